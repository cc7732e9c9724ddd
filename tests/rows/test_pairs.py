"""Preference pairs, and rows with nothing to learn."""

import numpy as np
import pytest

import streamtok as st

PAD = 9999


def side(number, length, prompt):
    return [number * 20 + at for at in range(length)], [at >= prompt for at in range(length)]


@pytest.fixture
def sides():
    lengths = np.random.default_rng(0).integers(3, 13, 400).tolist()
    return [side(number, length, 2) for number, length in enumerate(lengths)]


@pytest.fixture
def corpus(tmp_path, sides):
    st.write(tmp_path, sides, dtype="uint16", pairs=True)
    return st.open_corpus(tmp_path, bos_id=0)


def numbers(batches):
    return [[row // 40 for row in batch["inputs"][:, 0, 0].tolist()] for batch in batches]


@pytest.mark.parametrize(("max_len", "overflow"), [(11, None), (7, "truncate"), (7, "drop")])
@pytest.mark.parametrize("options", [{}, {"shuffle": st.Lanes(3, 2)}, {"memory_bytes": 400}])
def test_each_pair_comes_once_with_its_sides_together(corpus, sides, max_len, overflow, options):
    rows = st.pairs(corpus, max_len, pad_id=PAD, multiple_of=2, overflow=overflow)
    seen = []
    for batch in st.Pipeline(rows, 7, last_batch="keep", output="numpy", **options):
        (pair_numbers,) = numbers([batch])
        kept = [
            [part[: max_len + 1] for part in sides[2 * n + i]] for n in pair_numbers for i in (0, 1)
        ]
        width = max(len(ids) for ids, _ in kept) // 2 * 2

        def padded(values, filler, width=width):
            return values + [filler] * (width - len(values))

        lines = {key: array.reshape(-1, width).tolist() for key, array in batch.items()}
        assert batch["inputs"].shape == (len(pair_numbers), 2, width)
        assert lines["inputs"] == [padded(ids[:-1], PAD) for ids, _ in kept]
        assert lines["targets"] == [padded(ids[1:], PAD) for ids, _ in kept]
        assert lines["loss_mask"] == [padded(mask[1:], False) for _, mask in kept]
        seen += pair_numbers
    fits = [max(len(sides[2 * n][0]), len(sides[2 * n + 1][0])) <= 8 for n in range(200)]
    assert sorted(seen) == [n for n in range(200) if overflow != "drop" or fits[n]]
    assert rows.counts.dropped == 2 * (200 - len(seen))


def test_pairs_divide_among_ranks_and_resume(corpus):
    rows = st.pairs(corpus, 11, pad_id=PAD)
    whole = st.Pipeline(rows, 8)
    steps = numbers(whole)
    whole.seek(5)
    halves = [st.Pipeline(rows, 4, rank=rank, world_size=2) for rank in (0, 1)]
    for half in halves:
        half.load_state_dict(whole.state_dict())
    joined = [sorted(a + b) for a, b in zip(*map(numbers, halves), strict=True)]
    assert joined == [sorted(step) for step in steps[5:]]


def test_a_padded_last_batch_has_whole_filler_pairs(corpus):
    *_, last = st.Pipeline(st.pairs(corpus, 11, pad_id=PAD), 64, evaluation=True)
    assert last["loss_mask"].any(2).tolist() == [[True, True]] * 8 + [[False, False]] * 56


def test_pairs_and_other_data_are_not_taken_for_each_other(corpus, sides, tmp_path_factory):
    for view in (
        st.windows,
        lambda *a: st.documents(*a, pad_id=0),
        lambda *a: st.packed(*a, pad_id=0),
    ):
        with pytest.raises(st.DataError, match="rejected answers too"):
            view(corpus, 11)
    st.write(plain := tmp_path_factory.mktemp("plain"), sides, dtype="uint16")
    with pytest.raises(st.DataError, match="does not hold preference pairs"):
        st.pairs(st.open_corpus(plain), 11, pad_id=0)
    with pytest.raises(ValueError, match="Slice the rows"):
        st.pairs(corpus[5:], 11, pad_id=0)
    with pytest.raises(st.DataError, match='overflow="drop" to leave it out'):
        st.pairs(corpus, 7, pad_id=0)


def test_a_mask_that_is_all_false_is_refused_but_one_late_target_is_enough(tmp_path):
    st.write(tmp_path, [(np.ones(100_001, int), np.arange(100_001) == 100_000)], dtype="uint16")
    last = st.open_corpus(tmp_path)
    none = last[:-1]
    for view in (st.windows, lambda *a: st.packed(*a, pad_id=0, overflow="split")):
        assert len(view(last, 10)) == 10_000
        with pytest.raises(st.DataError, match="nothing to learn"):
            view(none, 10)


@pytest.mark.parametrize("view", [st.documents, st.packed, st.pairs])
def test_rows_whose_answers_were_cut_off_are_counted_or_refused(tmp_path, caplog, view):
    sides = [side(number, 10, 4 if number < 6 else 8) for number in range(20)]
    st.write(tmp_path, sides, dtype="uint16", pairs=view is st.pairs)
    corpus = st.open_corpus(tmp_path)
    assert view(corpus, 9, pad_id=0).without_targets == 0
    assert "no target" not in caplog.text
    some = view(corpus, 5, pad_id=0, overflow="truncate")
    assert (some.without_targets, len(some)) == ((7, 10) if view is st.pairs else (14, 20))
    assert "rows have no target" in caplog.text
    with pytest.raises(st.DataError, match=r"nothing to learn.*cut off every answer"):
        view(corpus, 3, pad_id=0, overflow="truncate")
