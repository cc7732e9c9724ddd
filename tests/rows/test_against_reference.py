"""Every tensor of every row type, against plain loops, wherever the boundaries come from."""

import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as some

import streamtok as st
from tests.rows import reference
from tests.rows.reference import BOS, EOS, batches, listed

SEPARATORS = [(EOS, None), (None, BOS), (EOS, BOS), (EOS, EOS)]
# Few ids, so that separators and padding turn up in the text, and side by side.
texts = some.lists(some.lists(some.integers(0, 7), max_size=14), min_size=2, max_size=12)
overflows = some.sampled_from(["split", "truncate", "drop"])
pad_ids = some.sampled_from([0, EOS, 70_000])


@contextmanager
def stored(source, data):
    """Yield a corpus, the pairs that it holds, and its BOS id."""
    documents = data.draw(texts)
    tokens = [token for document in documents for token in document]
    assume(len(tokens) > 2)
    needs_separator = source in ("separators", "both")
    eos_id, bos_id = data.draw(some.sampled_from(SEPARATORS + [(None, None)][needs_separator:]))
    ids, mask = {"eos_id": eos_id, "bos_id": bos_id}, None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if source == "separators":
            documents = reference.split_at_separators(tokens, **ids)
            corpus = st.open_corpus(np.array(tokens, np.uint8), **ids)
        elif source == "both":
            np.array(tokens, np.uint16).tofile(folder / "raw.bin")
            np.array(tokens, np.uint16).tofile(folder / "more.bin")
            st.write(folder / "indexed", documents, dtype="uint16")
            scanned = reference.split_at_separators(tokens, **ids)
            documents = scanned + documents + scanned
            parts = [folder / "raw.bin", folder / "indexed", folder / "more.bin"]
            corpus = st.open_corpus(parts, dtype="uint16", check_dtype=False, **ids)
        else:
            written = documents
            if source == "index and mask":
                mask = [token % 3 > 0 for token in tokens]
                written = [(np.array(d, int), np.array(d, int) % 3 > 0) for d in documents]
            st.write(folder, written, dtype="uint16", shard_tokens=30)
            corpus = st.open_corpus(folder, **ids)
        assert corpus.document_lengths().tolist() == [len(document) for document in documents]
        yield corpus, reference.all_pairs(documents, bos_id, mask), bos_id


@pytest.mark.parametrize("source", ["separators", "index", "index and mask", "both"])
@settings(max_examples=15)
@given(data=some.data(), limit=some.integers(1, 9), overflow=overflows, pad_id=pad_ids)
def test_all_rows_match_plain_loops(source, data, limit, overflow, pad_id):
    stride, multiple_of, spare = (data.draw(some.integers(1, 7)) for _ in range(3))
    with stored(source, data) as (corpus, pairs, bos_id):
        check_windows(corpus, pairs, min(limit, len(pairs)), stride)
        if pieces := reference.pieces_of(pairs, limit, overflow, bos_id):
            check_documents(corpus, pieces, limit, multiple_of, pad_id, overflow)
            check_packed(corpus, pieces, limit, limit + spare - 1, pad_id, overflow)


def check_rows(make_rows, expected):
    try:
        rows = make_rows()
    except st.DataError as error:
        assert "nothing to learn" in str(error)
        assert not any(any(row["loss_mask"]) for row in expected)
    else:
        assert listed(batches(rows, 5)) == expected


def check_windows(corpus, pairs, seq_len, stride):
    expected = reference.masked_windows(pairs, seq_len, stride)
    check_rows(partial(st.windows, corpus, seq_len, stride=stride, document_masks=True), expected)


def check_documents(corpus, pieces, max_len, multiple_of, pad_id, overflow):
    expected = []
    for start in range(0, len(pieces), 5):
        width = max(map(len, pieces[start : start + 5]))
        width += -width % multiple_of
        expected += [
            reference.row_of([piece], width, pad_id) for piece in pieces[start : start + 5]
        ]
    options = {"pad_id": pad_id, "multiple_of": multiple_of, "overflow": overflow}
    check_rows(partial(st.documents, corpus, max_len, **options), expected)


def check_packed(corpus, pieces, limit, seq_len, pad_id, overflow):
    expected = [reference.row_of(row, seq_len, pad_id) for row in reference.pack(pieces, seq_len)]
    options = {"pad_id": pad_id, "overflow": overflow, "max_document_len": limit}
    check_rows(partial(st.packed, corpus, seq_len, **options), expected)


def test_ids_do_not_wrap_in_rows_with_very_long_or_very_many_documents():
    documents = reference.counting_documents([70_000] + [2] * 70_000 + [300])
    pairs = reference.all_pairs([document.tolist() for document in documents])
    corpus = reference.in_memory(documents)

    windows = listed(batches(st.windows(corpus, len(pairs), document_masks=True), 1))
    packed = listed(batches(st.packed(corpus, 150_000, pad_id=0), 1))

    assert windows == reference.masked_windows(pairs, len(pairs), 1)
    assert packed == [reference.row_of(reference.pieces_of(pairs, 150_000, "split"), 150_000)]
