"""`shift_each_epoch` against a plain reference: the same windows, of a corpus that starts later."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtok as st
from tests.mixing.helpers import counting, first
from tests.support.counting import pipeline


def starts_of(batches):
    inputs = np.concatenate([batch["inputs"] for batch in batches])
    assert (inputs == inputs[:, :1] + np.arange(inputs.shape[1])).all()
    return inputs[:, 0]


@settings(max_examples=15)
@given(
    num_tokens=some.integers(60, 300),
    stride=some.sampled_from([3, 8, 9]),
    shuffle=some.sampled_from([True, st.Lanes(4, 3), "exact", False]),
    seed=some.integers(0, 9),
    stop=some.integers(1, 9),
)
def test_each_epoch_has_as_many_rows_at_an_offset_of_its_own(
    num_tokens, stride, shuffle, seed, stop
):
    rows = st.windows(counting("a", num_tokens), 8, stride=stride, shift_each_epoch=True)
    options = {"shuffle": shuffle, "seed": seed, "repeat": True}
    epochs = [starts_of([batch]) for batch in first(pipeline(rows, len(rows), **options), stride)]
    assert sorted(starts.min() for starts in epochs) == list(range(stride))
    for starts in epochs:
        assert sorted(starts) == list(starts.min() + stride * np.arange(len(rows)))
        assert num_tokens - (starts.max() + 9 - starts.min()) < 2 * stride

    old = pipeline(rows, 1, **options)
    old.seek(position := stop * len(rows) // 5)
    ranks = [pipeline(rows, 2, rank=rank, world_size=2, **options) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(old.state_dict())
    step = starts_of([loader.peek() for loader in ranks])
    assert sorted(step) == sorted(np.concatenate(epochs)[position : position + 4])


@pytest.mark.parametrize("options", [{"passes": {"a": 4, "b": 1}}, {"weights": {"a": 1, "b": 2}}])
def test_a_source_shifts_with_its_own_epochs_and_is_traced_there(options):
    a = st.windows(counting("a", 89), 8, shift_each_epoch=True)
    loader = pipeline(st.mix({"a": a[1:], "b": st.windows(counting("b", 641), 8)}, **options), 9)
    offsets = {}
    for step, batch in enumerate(first(loader, 10)):
        for row, origin in enumerate(loader.locate(step)):
            assert origin.token_offset == batch["inputs"][row, 0] % 10**7
            offsets.setdefault((origin.source, origin.epoch), set()).add(origin.token_offset % 8)
            if row == 0:
                (seen,) = loader.find(
                    origin.token_offset + 1, source=origin.source, epoch=origin.epoch
                )
                assert (seen.step, seen.row, seen.column) == (step, 0, 1)
    assert offsets["a", 0] == offsets["b", 0] == {0}
    assert len({offset for epoch in range(3) for offset in offsets["a", epoch]}) == 3


def test_evaluation_does_not_shift_and_a_state_does_not_cross_over():
    corpus = counting("a", 96)
    rows = st.windows(corpus, 8, shift_each_epoch=True)
    validation = pipeline(rows, 11, evaluation=True)
    assert [*starts_of(validation)] == [*starts_of(validation)] == list(range(0, 88, 8))
    with pytest.raises(st.CheckpointError, match="shift_each_epoch"):
        pipeline(st.windows(corpus, 8), 2).load_state_dict(pipeline(rows, 2).state_dict())
    with pytest.raises(st.DataError, match="needs 16"):
        st.windows(corpus[:15], 8, shift_each_epoch=True)
