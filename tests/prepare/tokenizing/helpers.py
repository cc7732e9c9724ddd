import json
import random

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
