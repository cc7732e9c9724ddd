"""Corpora of counting tokens, in which a token says where it came from."""

import itertools

import numpy as np

import streamtok as st


def write_shards(folder, tokens, cuts=(), name="train"):
    """Write `tokens` as raw shards that end at `cuts`, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    number = -1
    for nth, part in enumerate(np.split(tokens, sorted(cuts))):
        number += len(part) > 0
        # An empty file that is numbered like the others would be taken for a lost shard.
        stem = f"{name}_{number}" if len(part) else f"{name}_{max(0, number)}_empty{'y' * nth}"
        part.tofile(folder / f"{stem}.bin")
    return folder


def counting_rows(num_rows, seq_len=4, folder=None):
    """Return windows over an array or, given a folder, over three files there."""
    tokens = np.arange(num_rows * seq_len + 1, dtype=np.uint32)
    if folder is not None:
        tokens = write_shards(folder, tokens, [len(tokens) // 7, len(tokens) // 2])
    return st.windows(st.open_corpus(tokens, dtype="uint32"), seq_len)


def pipeline(rows, batch_size, **options):
    return st.Pipeline(rows, batch_size, **{"output": "numpy"} | options)


def row_numbers(batch):
    """Return the rows of a batch of counting windows, having checked every token of them."""
    inputs, targets = np.asarray(batch["inputs"]), np.asarray(batch["targets"])
    assert (inputs == inputs[:, :1] + np.arange(inputs.shape[1])).all()
    assert (targets == inputs + 1).all()
    return (inputs[:, 0] // inputs.shape[1]).tolist()


def take(batches, count=None):
    """Return the row numbers of the next `count` batches, or of all."""
    return [row_numbers(batch) for batch in itertools.islice(batches, count)]
