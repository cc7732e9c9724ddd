import numpy as np
import pytest
import torch

from streamtok.stages import split_batch


def test_parts_are_consecutive_rows_of_every_array():
    batch = {
        "inputs": np.arange(24).reshape(6, 4),
        "row_seeds": np.arange(6),
        "extra": (torch.arange(6),),
    }
    split = split_batch(3)(batch)

    assert split["inputs"].shape == (3, 2, 4)
    assert split["inputs"][1].tolist() == batch["inputs"][2:4].tolist()
    assert split["row_seeds"].tolist() == split["extra"][0].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert batch["inputs"].shape == (6, 4)


def test_each_part_gets_its_own_segment_offsets():
    offsets = np.array([0, 3, 4, 8, 9, 10, 12, 16, 16], np.int32)
    split = split_batch(2)({"inputs": np.zeros((4, 4)), "cu_seqlens": offsets, "max_seqlen": 4})

    assert split["cu_seqlens"].tolist() == [
        [0, 3, 4, 8, 8, 8, 8, 8, 8],
        [0, 1, 2, 4, 8, 8, 8, 8, 8],
    ]
    assert (split["cu_seqlens"].dtype, split["max_seqlen"]) == (np.int32, 4)


def test_an_empty_batch_gives_empty_parts():
    split = split_batch(2)({"inputs": np.zeros((0, 4)), "cu_seqlens": np.zeros(1, np.int32)})
    assert (split["inputs"].shape, split["cu_seqlens"].tolist()) == ((2, 0, 4), [[0], [0]])


def test_a_batch_that_does_not_divide_is_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"\[6\] rows.*multiple of 4"):
        split_batch(4)({"inputs": np.zeros((6, 4))})


def test_an_array_without_rows_first_is_refused_rather_than_cut():
    with pytest.raises(ValueError, match=r"\[2, 8\] rows"):
        split_batch(2)({"inputs": np.zeros((2, 8)), "causal": np.tri(8)})


@pytest.mark.parametrize(("parts", "error"), [(0, ValueError), (2.0, TypeError)])
def test_parts_must_be_a_positive_integer(parts, error):
    with pytest.raises(error, match="parts"):
        split_batch(parts)
