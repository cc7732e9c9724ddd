"""Copying runs in chunks and finding flags, against plain slices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

from streamtok.masks.runs import copy_runs, find_true

lengths_near_chunk_widths = some.sampled_from([0, 1, 15, 16, 17, 127, 128, 129, 256, 300])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64"])
@given(lengths=some.lists(lengths_near_chunk_widths, max_size=8), gap=some.integers(0, 2))
def test_runs_are_copied_and_nothing_beside_them(dtype, lengths, gap):
    lengths = np.array(lengths, np.int64)
    source = (np.arange(lengths.sum()) % 251 + 1).astype(dtype)
    starts, places = len(source) - np.cumsum(lengths), np.cumsum(lengths + gap) - lengths
    out, expected = np.zeros((2, (lengths + gap).sum()), dtype)
    for start, place, length in zip(starts, places, lengths, strict=True):
        expected[place : place + length] = source[start : start + length]

    copy_runs(source, starts, out, places, lengths)

    assert out.tolist() == expected.tolist()


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (3, 7), (4, 64)])
@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_flags_are_found_in_order(shape, share):
    flags = np.random.default_rng(0).random(shape) < share

    assert find_true(flags).tolist() == np.flatnonzero(flags).tolist()
