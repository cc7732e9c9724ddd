import json
import random
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamtok as st
from tests.prepare.writer.helpers import documents_of

BYTES = ("--tokenizer", "bytes")
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def lines_of(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def jsonl(texts):
    return lines_of({"text": text} for text in texts)


def parquet(texts):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def prose(num_words):
    words = ["the", "don't", "  ", "\n", "\n\n", "naïve", "12345", "日本語", "...", "tokenization"]
    generator = random.Random(0)
    return "".join(generator.choice(words) + generator.choice(["", " "]) for _ in range(num_words))


def ids_in(folder, **options):
    return documents_of(st.open_corpus(folder, **options))


def texts_in(folder, **options):
    return [bytes(ids).decode() for ids in ids_in(folder, **options)]


def texts_of(model, folder, **options):
    return [*map(model.decode, ids_in(folder, **options))]


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def masks_in(folder, view=st.documents):
    rows = view(st.open_corpus(folder), 4096, pad_id=0)
    with st.Pipeline(rows, 1, shuffle=False, repeat=False, output="numpy") as pipeline:
        each = [row for batch in pipeline for row in np.atleast_2d(batch["loss_mask"][0])]
    masks = [[False, *row.tolist()] for row in each]
    return [mask[: len(ids)] for mask, ids in zip(masks, ids_in(folder), strict=True)]


def learnt(model, folder, view=st.documents, joined=True):
    """Return the text that is learnt in each document, or a list of its stretches."""
    documents = []
    for ids, mask in zip(ids_in(folder), masks_in(folder, view), strict=True):
        runs = groupby(zip(ids, mask, strict=True), lambda token: token[1])
        documents.append([model.decode([id for id, _ in run]) for counts, run in runs if counts])
    return [*map("".join, documents)] if joined else documents
