"""Several splits, several parts, and running a job again."""

import itertools
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from streamtok.formats.layout import Manifest
from streamtok.prepare.writer.folders import open_folder
from streamtok.prepare.writer.jobs import OtherWriterError, begin
from streamtok.prepare.writer.shards import reader_of
from tests.prepare.writer.helpers import Killed, contents, kill_at, kill_before, names_in, seen


def job_of(folder, names, *, storage_options=None, overwrite=False, seed=0, num_parts=1):
    return begin(
        open_folder(folder, storage_options),
        [Manifest(name=name, dtype="uint16") for name in names],
        shard_tokens=2,
        overwrite=overwrite,
        settings={"seed": seed, "names": [*names], "parts": num_parts},
    )


def add(writer, document):
    writer.add(np.array([len(document)]), reader_of(np.array(document, int)), {})


def fill(job, number, splits):
    with job.part(number, job.record(number) or job.record(number, "saved")) as part:
        for name, documents in splits.items():
            writer = part.splits[name]
            for document in documents[writer.num_documents :]:
                add(writer, document)
                part.save("going")
        return part.finish(number)


def run(folder, splits, number=0, **options):
    with job_of(folder, splits, **options) as job:
        record = fill(job, number, splits)
        if job.num_parts == 1:
            return job.publish([record])
        return [] if job.missing_parts() else job.publish([*map(job.record, range(job.num_parts))])


def test_parts_open_only_when_all_are_done_and_in_their_own_order(place):
    folder, options = place
    parts = [[[1, 2], [3]], [], [[]], [[4]]]
    for number in (3, 0, 2, 3):
        assert run(folder, {"train": parts[number]}, number, num_parts=4, **options) == []
        assert seen(folder, **options) is None
    assert run(folder, {"train": parts[1]}, 1, num_parts=4, **options)
    assert seen(folder, **options) == [[1, 2], [3], [], [4]]
    assert len(names_in(folder, options)) == 1 + 4 * 3


def test_of_parts_that_finish_together_one_publishes(place):
    folder, options = place
    with job_of(folder, ["train"], num_parts=4, **options) as job, ThreadPoolExecutor(4) as workers:
        jobs = [pickle.loads(pickle.dumps(job)) if not options else job for _ in range(4)]
        records = [*workers.map(lambda n: fill(jobs[n], n, {"train": [[n]]}), range(4))]
        calls = [workers.submit(copy.publish, records) for copy in jobs]
        assert sum(isinstance(call.exception(), OtherWriterError) for call in calls) == 3
    assert seen(folder, **options) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("new", [{"train": [[3, 4], [5]], "val": [[6]]}, {"train": [[3]]}])
def test_splits_change_together_wherever_a_job_is_killed_and_it_can_be_run_again(tmp_path, new):
    old = {"train": [[1]], "val": [[2]]}
    run(tmp_path / "unbroken", new, seed=1)
    for step in itertools.count():
        folder = tmp_path / str(step)
        run(folder, old)
        with pytest.MonkeyPatch.context() as patch:
            kill_at(step, patch)
            try:
                run(folder, new, seed=1, overwrite=True)
                break
            except Killed:
                pass
        now = {name: found for name in old if (found := seen(folder, split=name))}
        assert any(all(both.get(n) == found for n, found in now.items()) for both in (old, new))
        run(folder, new, seed=1, overwrite=True)
        if "val" not in new:  # Then a dead lock of that name stays, for its next writer to remove.
            (folder / ".val.lock").unlink(missing_ok=True)
        assert contents(folder) == contents(tmp_path / "unbroken"), step


def test_only_splits_that_belong_to_the_replaced_data_go_with_it(tmp_path):
    run(tmp_path, {"train": [[1]], "val": [[2]], "test": [[3]]})
    st.write(tmp_path, [[4]], dtype="uint16", name="test", overwrite=True)
    run(tmp_path, {"train": [[5]]}, overwrite=True)
    assert [seen(tmp_path, split=name) for name in ("train", "val", "test")] == [[[5]], None, [[4]]]


def test_replacing_a_later_split_spares_the_first(tmp_path):
    run(tmp_path, {"train": [[1]], "val": [[2]]})
    run(tmp_path, {"val": [[3]]}, overwrite=True)
    assert [seen(tmp_path, split=name) for name in ("train", "val")] == [[[1]], [[3]]]


def test_a_corpus_of_version_1_can_be_replaced(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "golden_1", tmp_path / "old")
    run(folder, {"train": [[1]]}, overwrite=True)
    assert (seen(folder), len(contents(folder))) == ([[1]], 4)


def test_a_val_of_version_1_that_may_be_held_out_is_not_left_beside_a_new_train(tmp_path):
    golden = Path(__file__).parent / "golden_1" / "train.streamtok.json"
    empty = replace(
        Manifest.decode("", golden.read_bytes()), tokenizer={"vocab_size": 9}, shards=()
    )
    for name in ("train", "val"):
        (tmp_path / f"{name}.streamtok.json").write_bytes(replace(empty, name=name).encode())
    with pytest.raises(st.DataError, match="whether it was held out"):
        run(tmp_path, {"train": [[1]]}, overwrite=True)
    run(tmp_path, {"train": [[1]], "val": [[2]]}, overwrite=True)
    assert seen(tmp_path, split="val") == [[2]]


def test_another_jobs_saved_work_is_dropped_only_on_request(tmp_path):
    with pytest.raises(Killed), job_of(tmp_path, ["train", "val"]) as job, job.part() as part:
        add(part.splits["train"], [0, 1])
        add(part.splits["train"], [2, 3])
        part.save("half")
        raise Killed
    with job_of(tmp_path, ["train", "val"]) as job, job.part(0, job.record(0, "saved")) as part:
        assert (job.record(0, "saved")["state"], part.splits["train"].num_documents) == ("half", 1)
    before = contents(tmp_path)
    with pytest.raises(st.DataError, match="interrupted `streamtok tokenize` job"):
        st.write(tmp_path, [[7]], dtype="uint16")
    assert contents(tmp_path) == before
    with pytest.raises(st.DataError, match="seed was 0, not 1"):
        run(tmp_path, {"train": [[7]]}, seed=1)
    run(tmp_path, {"train": [[7]]}, seed=1, overwrite=True)
    assert (seen(tmp_path), len(contents(tmp_path))) == ([[7]], 4)


def test_of_two_runs_with_equal_settings_the_one_that_succeeds_has_stored_its_own_data(tmp_path):
    with job_of(tmp_path, ["train"]) as first, first.part() as part:
        add(part.splits["train"], [1])
        with job_of(tmp_path, ["train"]) as second:
            record = fill(second, 0, {"train": [[0]]})
            late_record = part.finish("the first's")
            second.publish([record])
            with pytest.raises(st.StorageError, match="Another writer"):
                first.publish([late_record])
    assert (seen(tmp_path), len(contents(tmp_path))) == ([[0]], 4)


def killed_while_moving(folder, documents):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_before("move", "train_00000.idx", patch)
        run(folder, {"train": documents})


def test_a_swap_that_was_killed_is_not_taken_for_an_overwrite_with_other_input(tmp_path):
    killed_while_moving(tmp_path, [[1]])
    run(tmp_path, {"train": [[2]]}, overwrite=True)
    assert (seen(tmp_path), len(contents(tmp_path))) == ([[2]], 4)


def test_an_overwrite_first_frees_the_room_that_a_killed_write_took(tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_before("create", ".crc", patch)
        st.write(tmp_path, [[1]], dtype="uint16")
    assert any(tmp_path.glob(".*/*.bin"))
    with job_of(tmp_path, ["train"], overwrite=True):
        assert not any(tmp_path.glob(".*/*.bin"))


def test_a_part_whose_shard_was_lost_is_done_again(tmp_path):
    run(tmp_path, {"train": [[1]]}, 0, num_parts=2)
    next(tmp_path.glob(".*/*.bin")).unlink()
    with pytest.raises(st.DataError, match="is missing"):
        run(tmp_path, {"train": [[2]]}, 1, num_parts=2)
    run(tmp_path, {"train": [[1]]}, 0, num_parts=2)
    assert seen(tmp_path) == [[1], [2]]


def test_an_empty_split_leaves_nothing(tmp_path):
    with pytest.raises(st.DataError, match="no tokens for val"):
        run(tmp_path, {"train": [[1]], "val": []})
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["train", "val"])
def test_a_swap_that_0_2_left_is_refused_and_left_as_it_is(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parent / "left_by_0_2" / "swap", tmp_path / "swap")
    before = contents(folder)
    with pytest.raises(st.DataError, match="Run it again with that version"):
        run(folder, {name: [[7]]}, overwrite=True)
    assert (contents(folder), seen(folder, split=name)) == (before, None)


def test_shards_that_0_1_left_unfinished_are_refused_and_stay_marked(tmp_path):
    (tmp_path / "train.unfinished").write_text("{}")
    (tmp_path / "train_00000.bin").write_bytes(b"ab")
    before = contents(tmp_path)
    with pytest.raises(st.DataError, match="no manifest lists"):
        run(tmp_path, {"train": [[7]]}, overwrite=True)
    assert contents(tmp_path) == before
