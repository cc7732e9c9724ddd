"""Sources of counting tokens. Each has a base of its own, so a token says where it came from."""

import itertools
from dataclasses import replace

import numpy as np

import streamtok as st
from streamtok.pipeline import state

BASE = 10_000_000
SEQ_LEN = 4


def counting(name, num_tokens, **options):
    tokens = base_of(name) + np.arange(num_tokens, dtype=np.uint32)
    return st.open_corpus(tokens, **options)


def base_of(name):
    return BASE * (ord(name) - ord("a"))


def sources(seq_len=SEQ_LEN, **sizes):
    """Windows with these numbers of rows, by one-letter name."""
    return {
        name: st.windows(counting(name, size * seq_len + 1), seq_len)
        for name, size in sizes.items()
    }


def as_version(version, loader):
    return state.encode(replace(state.decode(loader.state_dict()), version=version))


def as_version_1(loader):
    return as_version(1, loader)


def first(batches, count):
    return list(itertools.islice(batches, count))


def rows_of(batches, count):
    """Return the source and row of each window in the next batches, having checked its tokens."""
    found = []
    for batch in first(batches, count):
        inputs = batch["inputs"]
        assert (inputs == inputs[:, :1] + np.arange(inputs.shape[1])).all()
        assert (batch["targets"] == inputs + 1).all()
        found += [
            (chr(ord("a") + token // BASE), token % BASE // inputs.shape[1])
            for token in inputs[:, 0].tolist()
        ]
    return found


def drawn(loader, count):
    """Like `rows_of` one loop, but by `locate` and `seek`. An engine would plan far ahead."""
    found, epoch = [], loader.epoch
    for _ in range(count):
        found += [(origin.source, origin.source_row) for origin in loader.locate(loader.step)]
        loader.seek(loader.step + 1)
        if loader.epoch != epoch and not loader.rows.endless:
            break
    return found
