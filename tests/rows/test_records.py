"""Indexed datasets keep the promises of any other rows."""

import pickle
import threading
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

import streamtok as st


def pipeline_of(dataset, batch_size, *, workers=1, collate=None, **options):
    rows = st.records(dataset, workers=workers, collate=collate)
    return st.Pipeline(rows, batch_size, **{"output": "numpy"} | options)


def lists(batches):
    return [batch.tolist() for batch in batches]


class Computed:
    def __init__(self, size, item=lambda index: index):
        self.size, self.item = size, item

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.item(index)


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_each_epoch_has_every_item_once_in_an_order_that_workers_do_not_change(workers):
    pipeline, plain = pipeline_of(range(60), 6, workers=workers), pipeline_of(range(60), 6)
    first, second = lists(pipeline), lists(pipeline)

    assert [first, second] == [lists(plain), lists(plain)]
    assert first != second
    assert sorted(np.ravel(first)) == sorted(np.ravel(second)) == list(range(60))


def test_the_order_is_pinned():
    assert next(iter(pipeline_of(range(1000), 6))).tolist() == [175, 675, 275, 378, 811, 850]


def test_a_state_from_two_ranks_goes_on_at_three():
    whole = lists(pipeline_of(range(96), 12))
    saved = pipeline_of(range(96), 6, rank=1, world_size=2)
    list(islice(saved, 3))

    ranks = [pipeline_of(range(96), 4, rank=rank, world_size=3) for rank in range(3)]
    for pipeline in ranks:
        pipeline.load_state_dict(saved.state_dict())

    steps = zip(*ranks, strict=True)
    assert [sorted(np.concatenate(step)) for step in steps] == [sorted(b) for b in whole[3:]]


def test_five_billion_items_need_no_table():
    pipeline = pipeline_of(range(5_000_000_000), 100)
    pipeline.seek(len(pipeline) - 3)

    rows = np.concatenate(list(pipeline))

    assert len(set(rows)) == 300
    assert rows.min() >= 0 and 2**32 < rows.max() < 5_000_000_000


def test_slices_are_rows_and_pickle():
    rows = pickle.loads(pickle.dumps(st.records(range(100, 200))[10:50][5:-5]))

    assert sorted(np.concatenate(list(st.Pipeline(rows, 5)))) == list(range(115, 145))


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("error_type", [KeyError, IndexError])
def test_an_items_exception_comes_at_its_own_batch_and_the_state_points_there(workers, error_type):
    broken = {13}

    def item(index):
        if index in broken:
            raise error_type(index)
        return index

    pipeline = pipeline_of(Computed(24, item), 4, workers=workers, shuffle=False)
    delivered = []
    with pytest.raises(error_type, match=r"reading the dataset at \[13\]"):
        delivered.extend(pipeline)

    assert len(delivered) == pipeline.step == 3
    broken.clear()
    assert np.concatenate([*delivered, *pipeline]).tolist() == list(range(24))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_item_that_raises_stop_iteration_does_not_end_the_epoch_quietly(workers):
    with pytest.raises(RuntimeError):
        list(pipeline_of(Computed(8, lambda _: next(iter(()))), 2, workers=workers))


def test_without_workers_items_are_read_by_the_loop_as_it_asks():
    readers = []
    dataset = Computed(40, lambda index: readers.append(threading.current_thread()) or index)

    list(islice(pipeline_of(dataset, 4, workers=0), 2))

    assert readers == [threading.current_thread()] * 8


def test_workers_read_at_once():
    together = threading.Barrier(4, timeout=20)

    batches = pipeline_of(Computed(8, lambda index: (together.wait(), index)[1]), 1, workers=4)

    assert len(list(batches)) == 8


def test_reading_stops_at_the_prefetch_limit():
    read, reached = [], threading.Event()

    def item(index):
        read.append(index)
        if len(read) == 4:
            reached.set()
        return index

    with pipeline_of(Computed(1000, item), 1, workers=2, prefetch=3) as pipeline:
        batches = iter(pipeline)
        next(batches)
        assert reached.wait(20)
    assert len(read) == 4


Pair = namedtuple("Pair", "x name")


@pytest.mark.parametrize("collate", [None, default_collate])
@pytest.mark.parametrize("workers", [0, 2])
def test_keep_gives_a_rank_with_no_items_an_empty_batch_of_the_same_fields(collate, workers):
    items = [{"pair": Pair(np.ones(3, np.int16), "a"), "both": (i, 0.5)} for i in range(5)]
    options = {"last_batch": "keep", "collate": collate, "workers": workers}

    full, empty = pipeline_of(items, 2, rank=1, world_size=2, **options)

    assert (full["pair"].x.shape, list(full["pair"].name)) == ((2, 3), ["a", "a"])
    assert (empty["pair"].x.shape, list(empty["pair"].name)) == ((0, 3), [])
    assert empty["pair"].x.dtype == np.int16
    assert [field.shape for field in empty["both"]] == [(0,), (0,)]


def test_an_empty_batch_never_carries_another_items_count():
    def collate(items):
        return {"x": np.array(items), "count": len(items)}

    with pytest.raises(st.DataError, match="empty batch"):
        list(pipeline_of([1], 1, collate=collate, last_batch="keep", rank=1, world_size=2))


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_pad_counts_each_token_once_even_with_fewer_items_than_ranks(world_size):
    items = [{"input_ids": [n] * n, "labels": [n] * n} for n in range(1, 6)]
    options = {"collate": st.pad_collate(0), "last_batch": "pad", "world_size": world_size}

    batches = [b for r in range(world_size) for b in pipeline_of(items, 2, rank=r, **options)]

    expected = [token for item in items for token in item["labels"]]
    assert {len(batch["input_ids"]) for batch in batches} == {2}
    assert sum(batch["loss_mask"].sum() for batch in batches) == 5
    assert sorted(t for b in batches for t in b["input_ids"][b["attention_mask"]]) == expected
    assert sorted(t for b in batches for t in b["labels"][b["labels"] != -100]) == expected


def test_pad_clears_the_items_own_loss_mask_and_leaves_the_dataset_alone():
    items = [{"loss_mask": torch.tensor([True, False])}]

    (batch,) = pipeline_of(items, 3, last_batch="pad")

    assert batch["loss_mask"].tolist() == [[True, False], [False, False], [False, False]]
    assert items[0]["loss_mask"].tolist() == [True, False]


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_pad_marks_filler_in_fields_that_the_collate_leaves_as_lists(container):
    def collate(items):
        return {
            "loss_mask": [container([True] * item) for item in items],
            "labels": [container([item])[0] for item in items],
        }

    rows = st.records([1, 2], collate=collate)
    (batch,) = st.Pipeline(rows, 3, shuffle=False, last_batch="pad")

    assert [list(map(bool, row)) for row in batch["loss_mask"]] == [[1], [1, 1], [0, 0]]
    assert list(map(int, batch["labels"])) == [1, 2, -100]


@pytest.mark.parametrize("container", [tuple, list, lambda fields: dict(enumerate(fields))])
def test_pad_marks_each_field_of_nested_labels(container):
    rows = st.records([{"labels": container([np.array(5), np.array(6)])}])

    (batch,) = st.Pipeline(rows, 2, last_batch="pad")

    assert [batch["labels"][field].tolist() for field in (0, 1)] == [[5, -100], [6, -100]]


def test_an_evaluation_marks_filler_in_labels_that_are_a_dict_for_each_item():
    items = [{"classes": torch.arange(count), "name": "a"} for count in (1, 2, 3)]
    rows = st.records(items, collate=lambda items: {"labels": items})

    batches = list(st.Pipeline(rows, 2, evaluation=True))

    classes = [item["classes"].tolist() for batch in batches for item in batch["labels"]]
    assert classes == [[0], [0, 1], [0, 1, 2], [-100] * 3]
    assert [batch["loss_mask"].tolist() for batch in batches] == [[True, True], [True, False]]
    assert items[2]["classes"].tolist() == [0, 1, 2]


def test_pad_marks_labels_that_zip_left_as_a_tuple():
    def collate(items):
        return dict(zip(["text", "labels"], zip(*items, strict=True), strict=True))

    (batch,) = st.Pipeline(st.records([("a", 7)], collate=collate), 2, last_batch="pad")

    assert batch["labels"] == (7, -100)


def test_pad_marks_lists_inside_nested_labels_and_leaves_what_is_not_by_item():
    def collate(items):
        return {"labels": {"ids": items, "classes": ["a", "b", "c"], "count": 3}}

    (batch,) = st.Pipeline(st.records([[1, 2]], collate=collate), 2, last_batch="pad")

    assert batch["labels"] == {"ids": [[1, 2], [-100, -100]], "classes": [*"abc"], "count": 3}


@pytest.mark.parametrize("labels", [[1, 2, 3], np.ones(3), {"ids": np.ones(3)}, 1])
def test_pad_refuses_labels_that_have_no_entry_for_each_item(labels):
    rows = st.records([1], collate=lambda items: {"labels": labels})

    with pytest.raises(st.DataError, match="'labels' does not have one entry"):
        list(st.Pipeline(rows, 2, last_batch="pad"))


def test_pad_leaves_labels_that_are_text():
    (batch,) = st.Pipeline(st.records([{"labels": "cat"}]), 2, last_batch="pad")

    assert (batch["labels"], batch["loss_mask"].tolist()) == (["cat", "cat"], [True, False])


def test_pad_marks_filler_in_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")
    rows = st.records([1, 2], collate=lambda items: {"loss_mask": jnp.ones(len(items), bool)})

    (batch,) = st.Pipeline(rows, 3, last_batch="pad", output="jax")

    assert batch["loss_mask"].tolist() == [True, True, False]


def test_pad_puts_a_batch_that_is_no_dict_beside_its_mask():
    batches = list(pipeline_of(range(5), 4, last_batch="pad", shuffle=False))

    assert [b["data"][b["loss_mask"]].tolist() for b in batches] == [[0, 1, 2, 3], [4]]


def test_pad_refuses_a_collate_that_joins_items_into_one_row():
    def flatten(items):
        return {"labels": np.array([items])}

    with pytest.raises(st.DataError, match="filler"):
        list(pipeline_of(range(3), 2, collate=flatten, last_batch="pad"))


def test_a_torch_dataset_gives_what_a_dataloader_gives():
    dataset = TensorDataset(torch.randn(10, 3).bfloat16(), torch.arange(10))
    subset = Subset(dataset, [7, 1, 4, 2])

    ours = st.Pipeline(st.records(subset), 2, shuffle=False)

    torch.testing.assert_close(list(ours), list(torch.utils.data.DataLoader(subset, 2)))


def test_a_wrapper_that_forwards_attributes_is_not_bypassed():
    class Doubled(Computed):
        def __getattr__(self, name):
            return getattr(Subset(range(4), range(4)), name)

    assert lists(pipeline_of(Doubled(4, lambda i: 2 * i), 4, shuffle=False)) == [[0, 2, 4, 6]]


def test_a_hugging_face_dataset_resumes_after_moving_and_is_told_from_another(tmp_path):
    datasets = pytest.importorskip("datasets")
    columns = {"input_ids": [[n] * n for n in range(1, 9)], "text": list("abcdefgh")}
    dataset = datasets.Dataset.from_dict(columns)
    dataset.save_to_disk(tmp_path)
    options = {"collate": st.pad_collate(0), "shuffle": False}
    saved = pipeline_of(dataset, 2, **options)
    saved.seek(1)

    moved = pipeline_of(datasets.load_from_disk(tmp_path).with_format("torch"), 2, **options)
    moved.load_state_dict(saved.state_dict())

    batch = next(iter(moved))
    assert (batch["input_ids"].tolist(), batch["text"]) == ([[3, 3, 3, 0], [4] * 4], ["c", "d"])
    with pytest.raises(st.CheckpointError, match="fingerprint"):
        pipeline_of(dataset.shuffle(1), 2, **options).load_state_dict(saved.state_dict())
    with pytest.raises(TypeError, match="one split"):
        st.records(datasets.DatasetDict(train=dataset))
    with pytest.raises(TypeError, match="streamed"):
        st.records(dataset.to_iterable_dataset())


@pytest.mark.parametrize(
    ("saved", "loaded", "differs"),
    [
        (st.records(range(10)), st.records(np.arange(10), workers=0), None),
        (st.records(Computed(10, lambda _: 1 / 0)), st.records(Computed(10)), None),
        (st.records(Computed(10)), st.records(Computed(11)), "items"),
        (st.records(range(10))[:5], st.records(range(10))[5:], "items"),
        (st.records(list("abc")), st.records(list("abd")), "fingerprint"),
        (st.records(torch.ones(4, 2)), st.records(torch.zeros(4, 2)), "fingerprint"),
        (
            st.records(Subset(Computed(9), [1, 2])),
            st.records(Subset(Computed(9), [1, 3])),
            "fingerprint",
        ),
        (
            st.records(Computed(9), fingerprint="v1"),
            st.records(Computed(9), fingerprint="v2"),
            "fingerprint was 'v1'",
        ),
    ],
)
def test_a_state_loads_only_onto_the_same_items(saved, loaded, differs):
    source, target = st.Pipeline(saved, 1), st.Pipeline(loaded, 1)
    source.seek(1)
    if differs:
        with pytest.raises(st.CheckpointError, match=differs):
            target.load_state_dict(source.state_dict())
    else:
        target.load_state_dict(source.state_dict())
    assert target.step == (0 if differs else 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("output", ["numpy", "torch", "jax"])
def test_every_output_delivers_its_own_arrays_after_the_stages(output, workers):
    framework = pytest.importorskip(output)
    kind = getattr(framework, {"numpy": "ndarray", "torch": "Tensor", "jax": "Array"}[output])
    items = [{"x": torch.tensor([i, i]), "name": str(i)} for i in range(2)]
    options = {"output": output, "workers": workers, "shuffle": False}

    for stages, factor in ([], 1), ([lambda batch: batch | {"x": batch["x"] * 2}], 2):
        (batch,) = pipeline_of(items, 2, stages=stages, **options)
        assert isinstance(batch["x"], kind)
        assert (batch["x"].tolist(), batch["name"]) == ([[0, 0], [factor] * 2], ["0", "1"])


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"dataset": iter([1])}, TypeError),
        ({"dataset": "train.jsonl"}, TypeError),
        ({"dataset": st.synthetic(100, vocab_size=9)}, TypeError),
        ({"dataset": [1], "workers": -1}, ValueError),
        ({"dataset": [1], "fingerprint": 2}, TypeError),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error):
        st.records(**arguments)
