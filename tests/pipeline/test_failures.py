"""Right data or an error, which arrives as itself and leaves the state at the failed batch."""

import asyncio
import os

import numpy as np
import pytest

import streamtok as st
from tests.support.counting import counting_rows, pipeline, row_numbers, take, write_shards

NUM_ROWS = 200
EPOCH = take(pipeline(counting_rows(NUM_ROWS), 4))


def until_error(batches, error, match=None):
    seen = []
    with pytest.raises(error, match=match):
        for batch in batches:
            seen.append(row_numbers(batch))
    return seen


def failing_once_at(step, error):
    errors = [error]

    def stage(batch):
        if row_numbers(batch) == EPOCH[step] and errors:
            raise errors.pop()
        return batch

    return stage


@pytest.mark.parametrize("step", [0, 7, 49])
@pytest.mark.parametrize("error", [KeyError, SystemExit, asyncio.CancelledError])
def test_a_stages_error_arrives_at_its_batch_and_a_new_loop_retries_it(rows, step, error):
    loader = pipeline(rows, 4, stages=[failing_once_at(step, error("boom"))], stage_workers=3)
    assert until_error(loader, error) == EPOCH[:step]
    assert loader.step == step
    assert take(loader) == EPOCH[step:]


@pytest.mark.asyncio
async def test_an_error_reaches_async_for_as_itself_and_the_iterator_can_retry(rows):
    error = KeyError("boom")
    batches = aiter(pipeline(rows, 4, stages=[failing_once_at(0, error)]))
    with pytest.raises(KeyError) as caught:
        await anext(batches)
    assert caught.value is error
    assert "step 0" in error.__notes__[0]
    assert row_numbers(await anext(batches)) == EPOCH[0]


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration])
def test_a_stage_cannot_end_an_epoch_early_by_accident(rows, error):
    assert until_error(pipeline(rows, 4, stages=[failing_once_at(2, error())]), RuntimeError)


def test_a_stage_that_returns_nothing_is_named(rows):
    def forgetful(batch):
        batch["inputs"] += 1

    until_error(pipeline(rows, 4, stages=[forgetful]), TypeError, "forgetful returned None")


def test_after_a_break_an_error_points_at_the_next_batch(rows):
    broken = []
    loader = pipeline(rows, 4, stages=[lambda batch: 1 / 0 if broken else batch])
    take(loader, 1)
    broken.append(True)
    until_error(loader, ZeroDivisionError)
    assert (loader.epoch, loader.step) == (0, 1)


def replace(path):
    path.with_name(".new").write_bytes(bytes(path.stat().st_size))
    path.with_name(".new").replace(path)


@pytest.mark.parametrize("damage", [replace, os.remove, lambda path: os.truncate(path, 40)])
def test_a_shard_that_changes_is_named_and_earlier_batches_still_arrive(tmp_path, damage):
    write_shards(tmp_path, np.arange(40_001, dtype=np.uint32), [30_000])
    loader = pipeline(st.windows(st.open_corpus(tmp_path, dtype="uint32"), 4), 4, shuffle=False)
    damage(tmp_path / "train_1.bin")
    seen = until_error(loader, st.StorageError, "train_1.bin")
    seen += until_error(loader, st.StorageError, "train_1.bin")
    assert np.ravel(seen).tolist() == list(range(4 * loader.step))
    assert 0 < loader.step < 30_000 // 16


@pytest.mark.parametrize("shuffle", [True, False, "exact"])
@pytest.mark.parametrize("bad_id", [50_000, -1])
def test_an_impossible_id_fails_its_own_batch_giving_shard_and_offset(tmp_path, shuffle, bad_id):
    tokens = np.arange(40_001, dtype=np.int32)
    tokens[30_002] = bad_id
    corpus = st.open_corpus(write_shards(tmp_path, tokens, [999]), dtype="int32", vocab_size=50_000)
    clean = take(pipeline(counting_rows(10_000), 40, shuffle=shuffle))
    bad_step = next(step for step, rows in enumerate(clean) if 7500 in rows)
    loader = pipeline(st.windows(corpus, 4), 40, shuffle=shuffle)
    message = f"train_1.bin holds the id {bad_id} at token offset 29003"

    assert until_error(loader, st.DataError, message) == clean[:bad_step]

    loader.seek(loader.step + 1)
    assert take(loader) == clean[bad_step + 1 :]
    with pytest.raises(st.DataError, match=message):
        corpus.read(30_000, 30_010)
