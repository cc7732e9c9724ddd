"""The default collate stacks, and the padding one pads by length."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some

import streamtok as st
from streamtok.rows.collate import stack


@given(
    sequences=some.lists(some.lists(some.integers(0, 3), max_size=9), min_size=1, max_size=5),
    multiple_of=some.integers(1, 5),
    container=some.sampled_from([list, lambda s: np.array(s, np.uint8), torch.LongTensor]),
)
def test_padding_goes_by_length_even_where_tokens_equal_pad_id(sequences, multiple_of, container):
    batch = st.pad_collate(3, multiple_of=multiple_of)([container(s) for s in sequences])

    width = next(n for n in range(0, 99, multiple_of) if n >= max(map(len, sequences)))

    def padded(row_of, fill):
        return [row_of(s) + [fill] * (width - len(s)) for s in sequences]

    assert batch["input_ids"].dtype == np.int64
    assert batch["input_ids"].tolist() == padded(list, 3)
    assert batch["attention_mask"].tolist() == padded(lambda s: [True] * len(s), False)
    assert batch["position_ids"].tolist() == padded(lambda s: list(range(len(s))), 0)


def test_each_field_is_padded_with_what_counts_for_nothing_there():
    first = {"ids": [5, 6], "labels": [-100, 6], "attention_mask": [0, 1], "n": 1, "tags": ["a"]}
    second = {"ids": [7], "labels": [7], "attention_mask": [1], "n": 2, "tags": []}

    batch = st.pad_collate(9, key="ids")([first, second])

    assert batch.pop("tags") == [["a"], []]
    assert {key: array.tolist() for key, array in batch.items()} == {
        "ids": [[5, 6], [7, 9]],
        "labels": [[-100, 6], [7, -100]],
        "attention_mask": [[0, 1], [1, 0]],
        "n": [1, 2],
        "position_ids": [[0, 1], [0, 0]],
    }


def test_a_list_of_arrays_is_fields_and_a_list_of_numbers_is_one_array():
    images, labels = stack([[np.zeros((2, 2), np.uint8), 1], [np.ones((2, 2), np.uint8), 0]])

    assert (images.shape, images.dtype, labels.tolist()) == ((2, 2, 2), np.uint8, [1, 0])
    assert stack([[1, 2], [3, 4]]).tolist() == [[1, 2], [3, 4]]


def test_a_field_with_no_numbers_is_a_list():
    assert stack([{"x": []}, {"x": ["a"]}, {"x": None}]) == {"x": [[], ["a"], None]}


def test_tuples_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="shorter"):
        stack([(1, 2), (1,)])


def test_a_batch_shares_no_memory_with_its_items():
    item = np.arange(3)

    assert not np.shares_memory(stack([item]), item)


@pytest.mark.parametrize(
    ("collate", "items", "message"),
    [
        (stack, [{"x": [1]}, {"x": [1, 2]}], r"item\['x'\] has the shapes .*st.pad_collate"),
        (stack, [{"x": 1}, {"x": 1, "y": 2}], "same keys"),
        (stack, [{"x": 1}, {"x": None}], r"item\['x'\] holds numbers in only some"),
        (st.pad_collate(0), [{"input_ids": [1], "x": x} for x in (None, [2])], "only some"),
        (st.pad_collate(0), [{"tokens": [1]}], "key="),
        (st.pad_collate(0), ["some text"], "key="),
        (st.pad_collate(0), [np.ones((1, 2)), np.ones((1, 3))], "first axis"),
    ],
)
def test_items_that_do_not_fit_together_are_refused_by_name(collate, items, message):
    with pytest.raises(st.DataError, match=message):
        collate(items)


def test_a_pair_of_sequences_is_not_taken_for_a_sequence_of_two_tokens():
    with pytest.raises(st.DataError, match="dicts with one under"):
        st.pad_collate(0)([([5, 6, 7], [6, 7, 8])] * 2)
