import json
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from streamtok.pipeline import state as state_format
from tests.support.counting import counting_rows, pipeline, row_numbers, take, write_shards

ROWS = counting_rows(100)
STREAM = np.ravel(take(pipeline(ROWS, 100, repeat=True), 3)).tolist()
GOLDEN = Path(__file__).with_name("golden_state_v1.json")


def resumed(saved, batch_size, rows=ROWS, **options):
    fresh = pipeline(rows, batch_size, **options)
    fresh.load_state_dict(saved)
    return fresh


def test_the_state_counts_batches_delivered_not_prefetched():
    first = pipeline(ROWS, 4)
    batches = iter(first)
    take(batches, 3)
    again = resumed(first.state_dict(), 4)
    assert (again.step, again.position, again.epoch) == (3, 12, 0)
    assert take(again) == take(batches)


def test_loading_or_seeking_inside_a_loop_discards_what_was_fetched():
    loader = pipeline(ROWS, 4)
    batches = iter(loader)
    take(batches, 5)
    saved = loader.state_dict()
    take(batches, 4)
    loader.load_state_dict(saved)
    assert take(batches, 1) == [STREAM[20:24]]
    loader.seek(1)
    assert take(batches, 1) == [STREAM[4:8]]


@pytest.mark.parametrize("world_size", [16, 3])
def test_a_state_is_equal_on_every_rank_and_loads_on_another_world_size(world_size):
    states = []
    for rank in range(8):
        loader = pipeline(ROWS, 2, repeat=True, rank=rank, world_size=8)
        take(loader, 5)
        states.append(loader.state_dict())
    assert states == states[:1] * 8
    assert len(json.dumps(states[0])) < 1024
    ranks = [
        take(resumed(states[0], 2, repeat=True, rank=rank, world_size=world_size), 2)
        for rank in range(world_size)
    ]
    assert sorted(np.ravel(ranks)) == sorted(STREAM[80 : 80 + 4 * world_size])


def test_batch_size_warms_up_inside_a_loop_and_steps_keep_their_meaning():
    loader, seen = pipeline(ROWS, 4), []
    for batch in loader:
        seen.append(row_numbers(batch))
        if loader.step == 5:
            saved = loader.state_dict()
            loader.batch_size = 6
    assert [len(rows) for rows in seen] == [4] * 5 + [6] * 13
    assert np.concatenate(seen).tolist() == STREAM[:98]
    assert take(resumed(saved, 6), 1) == [STREAM[20:26]]
    loader.seek(2)
    loader.seek(6)
    assert take(loader, 1) == [STREAM[26:32]]


def test_a_batch_size_that_cannot_work_changes_nothing():
    loader = pipeline(ROWS, 4)
    with pytest.raises(st.DataError):
        loader.batch_size = 101
    assert take(loader, 1) == [STREAM[:4]]


def test_a_state_saved_on_an_epochs_last_batch_gives_all_of_the_next():
    loader = pipeline(ROWS, 8)
    take(loader, 12)
    assert (loader.epoch, loader.position) == (1, 100)
    assert np.ravel(take(resumed(loader.state_dict(), 8))).tolist() == STREAM[100:196]


def test_a_new_loop_continues_when_repeating():
    loader = pipeline(ROWS, 7, repeat=True)
    assert np.ravel(take(loader, 10) + take(loader, 10)).tolist() == STREAM[:140]


def test_a_state_may_be_loaded_with_other_repeat_or_last_batch():
    loader = pipeline(ROWS, 8, repeat=True)
    take(loader, 23)
    assert take(resumed(loader.state_dict(), 12, last_batch="keep")) == [
        STREAM[184:196],
        STREAM[196:200],
    ]


def test_seeking_far_reads_nothing_on_the_way(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.truncate(2 * 10**11)
    rows = st.windows(st.open_corpus(tmp_path, dtype="uint16"), 2048)
    with pipeline(rows, 8, rank=5, world_size=8) as loader:
        loader.seek(660_000)
        next(iter(loader))
    assert loader.step == 660_001
    assert loader.stats().bytes_fetched < 100e6


def test_moved_resharded_and_widened_data_loads(tmp_path):
    tokens = np.arange(40_001)
    first = write_shards(tmp_path / "a", tokens.astype(np.uint16), [700])
    loader = pipeline(st.windows(st.open_corpus(first, dtype="uint16"), 4), 4)
    batches = iter(loader)
    take(batches, 3)
    saved, expected = loader.state_dict(), take(batches, 2)
    moved = st.open_corpus(shutil.copytree(first, tmp_path / "b"), dtype="uint16")
    recut = st.open_corpus(write_shards(tmp_path / "c", tokens, [5, 9000]), dtype="int64")
    for corpus in (moved, recut):
        assert take(resumed(saved, 4, st.windows(corpus, 4)), 2) == expected


def other_rows(tokens, seq_len=4, **options):
    return st.windows(st.open_corpus(np.array(tokens, np.uint32)), seq_len, **options)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rows": other_rows(range(401), 8)}, "seq_len was 4 and is now 8"),
        ({"rows": other_rows(range(401), stride=5)}, "stride"),
        ({"rows": other_rows(range(402))}, "num_tokens"),
        ({"rows": other_rows(range(1, 402))}, "other content"),
        ({"rows": ROWS[:50]}, "row_slice"),
        ({"rows": st.windows(ROWS.corpus[1:], 4)}, "slice of the corpus"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": "exact"}, "shuffle"),
        ({"shuffle": st.Lanes(96)}, "shuffle"),
    ],
)
def test_a_state_from_another_run_is_refused_naming_what_differs(options, named):
    with pytest.raises(st.CheckpointError, match=named):
        resumed(pipeline(ROWS, 4).state_dict(), 4, **options)


def test_one_replaced_shard_among_many_is_noticed(tmp_path):
    write_shards(tmp_path, np.arange(300_000, dtype=np.uint32), range(1000, 300_000, 1000))
    saved = pipeline(st.windows(st.open_corpus(tmp_path, dtype="uint32"), 4), 4).state_dict()
    np.arange(1000, dtype=np.uint32).tofile(tmp_path / "train_4.bin")
    with pytest.raises(st.CheckpointError, match="a shard"):
        resumed(saved, 4, st.windows(st.open_corpus(tmp_path, dtype="uint32"), 4))


def test_a_shard_shuffle_does_not_resume_on_other_cuts(tmp_path):
    tokens = np.arange(401, dtype=np.uint16)
    rows = [
        st.windows(st.open_corpus(write_shards(tmp_path / str(cut), tokens, [cut]), dtype="u2"), 4)
        for cut in (100, 200)
    ]
    with pytest.raises(st.CheckpointError, match="shards"):
        resumed(pipeline(rows[0], 4, shuffle="shards").state_dict(), 4, rows[1], shuffle="shards")


def test_damage_anywhere_in_a_state_is_refused_and_changes_nothing():
    loader = pipeline(ROWS, 4)
    loader.seek(7)
    ((key, text),) = loader.state_dict().items()
    damaged = [{}, None, {key: 3}, {key: "[]"}, {key: "[" * 10**6}]
    damaged += [{key: text[:cut]} for cut in range(0, len(text), 11)]
    damaged += [{key: text[:i] + chr(ord(c) ^ 1) + text[i + 1 :]} for i, c in enumerate(text)]
    for saved in damaged:
        with pytest.raises(st.CheckpointError):
            loader.load_state_dict(saved)
    assert loader.step == 7


def test_a_newer_state_is_refused():
    with pytest.raises(st.CheckpointError, match="newer streamtok"):
        resumed({"streamtok": json.dumps({"version": state_format.VERSION + 1})}, 4)


def test_the_golden_state_resumes_onto_the_same_rows(tmp_path):
    golden = json.loads(GOLDEN.read_text())
    write_shards(tmp_path, np.arange(1_000_001, dtype=np.uint32), [333_333])
    rows = st.windows(st.open_corpus(tmp_path, dtype="uint32"), 4)
    loader = resumed(golden["state"], 3, rows, seed=11, rank=2, world_size=5)
    assert take(loader, len(golden["next_batches"])) == golden["next_batches"]


def test_corpora_rows_and_pipelines_pickle(tmp_path):
    write_shards(tmp_path, np.arange(401, dtype=np.uint32), [77])
    loader = pipeline(st.windows(st.open_corpus(tmp_path, dtype="uint32"), 4), 4, repeat=True)
    batches = iter(loader)
    take(batches, 2)
    assert take(pickle.loads(pickle.dumps(loader)), 3) == take(batches, 3)


def test_a_pipeline_pickled_inside_a_loop_goes_on_with_that_epoch():
    loader = pipeline(ROWS, 4)
    batches = iter(loader)
    take(batches, 2)
    assert take(pickle.loads(pickle.dumps(loader))) == take(batches)


TRAINER = """
import json, os, random, signal, sys
import streamtok as st

folder, world_size, checkpoint, steps = sys.argv[1], *map(json.loads, sys.argv[2:])
rows = st.windows(st.open_corpus(folder, dtype="uint32"), 4)
ranks = [
    st.Pipeline(rows, 12 // world_size, rank=rank, world_size=world_size, repeat=True,
                output="numpy")
    for rank in range(world_size)
]
if checkpoint:
    for own in ranks:
        own.load_state_dict(checkpoint)
for done, batches in enumerate(zip(*ranks), 1):
    step = sorted(int(first) // 4 for batch in batches for first in batch["inputs"][:, 0])
    print(json.dumps([step, random.choice(ranks).state_dict()]), flush=True)
    if done == steps:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_killed_at_random_steps_and_resumed_on_random_world_sizes_gives_one_stream(tmp_path):
    write_shards(tmp_path, np.arange(4001, dtype=np.uint32), [1234])
    chance, stream, checkpoint = random.Random(0), [], None
    for _ in range(8):
        arguments = [chance.choice([1, 2, 3, 4, 6]), checkpoint, chance.randint(5, 60)]
        command = [sys.executable, "-c", TRAINER, tmp_path, *map(json.dumps, arguments)]
        job = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert job.returncode == -9, job.stderr
        lines = [json.loads(line) for line in job.stdout.splitlines()]
        saved = lines[: len(lines) - chance.randint(0, 4)]  # The last checkpoint lags the crash.
        stream += [step for step, _ in saved]
        checkpoint = saved[-1][1]
    unbroken = take(pipeline(counting_rows(1000), 12, repeat=True), len(stream))
    assert len(stream) > 2 * 1000 // 12
    assert stream == [sorted(step) for step in unbroken]
