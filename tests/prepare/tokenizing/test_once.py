"""A job is done once: not again for the same input, and on one rank of several."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MappingProxyType

import pytest

import streamtok as st
from streamtok.prepare.tokenizing import job, once
from streamtok.prepare.writer import locks
from tests.prepare.tokenizing.helpers import chat, jsonl, texts_in
from tests.prepare.writer.helpers import Killed, kill_before


@pytest.fixture
def runs(monkeypatch):
    """Has an item for each time that the work was done."""
    done, write_share = [], job.write_share

    def counted(*arguments, **options):
        state = write_share(*arguments, **options)
        done.append(state)
        return state

    monkeypatch.setattr(job, "write_share", counted)
    return done


@pytest.fixture(params=["file", "large file", "list", "dataset"])
def source_of(request, save, monkeypatch):
    def source(texts):
        if request.param == "list":
            return [{"text": text} for text in texts]
        if request.param == "dataset":
            dataset = pytest.importorskip("datasets").Dataset.from_dict({"text": texts})
            return dataset.map(dict, new_fingerprint="same")
        path = save("a.jsonl", jsonl(texts))
        os.utime(path, (1, 1))
        return path

    if request.param == "large file":
        monkeypatch.setattr(once, "MOST_HASHED_BYTES", 0)
    return source


def test_the_same_job_returns_at_once_and_another_never_does(source_of, out, runs):
    source = source_of(["one", "", "two"])
    report = st.tokenize(source, out, tokenizer="bytes")
    assert st.tokenize(source, out, tokenizer="bytes") == report
    assert len(runs) == 1
    for options in ({"eos_id": 0}, {"skip_bad": True}, {"dtype": "uint16"}, {"shard_tokens": 4}):
        with pytest.raises(st.DataError, match="already holds"):
            st.tokenize(source, out, tokenizer="bytes", **options)
    with pytest.raises(st.DataError, match="already holds"):
        st.tokenize(source_of(["one", "", "owt"]), out, tokenizer="bytes")


def test_another_template_is_another_job(model, out, runs):
    records = [{"messages": chat("u:one", "a:two")}]
    for _ in range(2):
        st.tokenize(records, out, tokenizer=model)
    assert len(runs) == 1
    model.chat_template += " "
    with pytest.raises(st.DataError, match="already holds"):
        st.tokenize(records, out, tokenizer=model)


def test_a_corpus_that_was_replaced_or_lost_a_file_is_not_taken_for_the_result(out):
    records = [{"text": "one"}]
    for spoil in (
        lambda: st.write(out, [[1, 2, 3]], dtype="uint8", overwrite=True),
        lambda: (out / "train_00000.idx").unlink(),
    ):
        st.tokenize(records, out, tokenizer="bytes", overwrite=True)
        assert texts_in(out) == ["one"]
        spoil()
        with pytest.raises(st.DataError, match="already holds"):
            st.tokenize(records, out, tokenizer="bytes")


def test_a_generator_is_never_taken_for_unchanged(out):
    st.tokenize(iter(["one"]), out, tokenizer="bytes")
    with pytest.raises(st.DataError, match="already holds"):
        st.tokenize(iter(["two"]), out, tokenizer="bytes")


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_several_ranks_one_writes_to_a_bucket(s3, monkeypatch, runs, overwrite):
    monkeypatch.setenv("WORLD_SIZE", "3")
    url, options = s3.new_prefix(), {"storage_options": s3.storage_options}

    def rank(_):
        st.tokenize([{"text": "one"}], url, tokenizer="bytes", overwrite=overwrite, **options)
        return texts_in(url, **options)

    with ThreadPoolExecutor(3) as ranks:
        assert [*ranks.map(rank, range(3))] == [["one"]] * 3
    assert len(runs) == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_ranks_with_generators_share_the_work_of_equal_records(out, monkeypatch, runs, overwrite):
    monkeypatch.setenv("WORLD_SIZE", "3")
    texts = [f"{number}" for number in range(100)]

    def rank(_):
        return st.tokenize(iter(texts), out, tokenizer="bytes", overwrite=overwrite)

    with ThreadPoolExecutor(2) as ranks:
        first, second = ranks.map(rank, range(2))
    assert first == second == rank("late")
    assert (len(runs), texts_in(out)) == (1, texts)

    with pytest.raises(st.DataError, match="already holds"):
        st.tokenize(iter([*texts, "more"]), out, tokenizer="bytes")
    st.tokenize(iter(["other"]), out, tokenizer="bytes", overwrite=True)
    assert texts_in(out) == ["other"]


def test_paths_in_no_order_are_read_in_natural_order_and_never_as_texts(save, out):
    paths = [save(f"{name}.txt", name.encode()) for name in ("c", "a10", "b", "a2")]

    with pytest.raises(ValueError, match="To read files, pass a list"):
        st.tokenize(map(str, paths), out, tokenizer="bytes")
    st.tokenize(iter(paths), out, tokenizer="bytes")

    assert texts_in(out) == ["a2", "a10", "b", "c"]


def test_a_damaged_receipt_vouches_for_nothing(out):
    st.tokenize([{"text": "a"}], out, tokenizer="bytes")
    (out / ".train.tokenized").write_text('{"ident')

    with pytest.raises(st.DataError, match="already holds"):
        st.tokenize([{"text": "a"}], out, tokenizer="bytes")


def test_a_generators_records_may_hold_what_cannot_be_copied(out):
    st.tokenize(({"text": text, "log": sys.stderr} for text in "ab"), out, tokenizer="bytes")

    assert texts_in(out) == ["a", "b"]


@pytest.mark.parametrize("world_size", ["1", "2"])
def test_a_generator_may_fill_one_dict_again(out, monkeypatch, world_size):
    def records(record):
        for record["text"] in texts:
            yield MappingProxyType(record)

    monkeypatch.setenv("WORLD_SIZE", world_size)
    texts = [f"{number}" for number in range(200)]
    st.tokenize(records({}), out, tokenizer="bytes")
    assert texts_in(out) == texts


def test_a_generator_may_fill_the_lists_in_its_records_again(out):
    def records(tags):
        for tags[0] in range(100):
            yield {"text": "one", "tags": tags}

    st.tokenize(records([0]), out, tokenizer="bytes", keep="tags")
    assert [*st.open_corpus(out).column("tags")] == [[number] for number in range(100)]


@pytest.mark.parametrize("world_size", ["1", "2"])
def test_a_generator_in_a_wrapper_loses_no_record(out, monkeypatch, world_size):
    class ProgressBar:
        def __init__(self, records):
            self.records = records

        def __iter__(self):
            return (record for record in self.records)

    monkeypatch.setenv("WORLD_SIZE", world_size)
    texts = [f"{number}" for number in range(200)]
    st.tokenize(ProgressBar(iter(texts)), out, tokenizer="bytes")
    assert texts_in(out) == texts


def once_after(module, name, act, monkeypatch):
    """Call `act` when a function first returns."""
    real = getattr(module, name)

    def followed(*arguments, **options):
        monkeypatch.setattr(module, name, real)
        result = real(*arguments, **options)
        act()
        return result

    monkeypatch.setattr(module, name, followed)


@pytest.mark.parametrize("rivals_part", [None, "0/2"])
def test_a_part_that_has_lost_its_job_does_not_report_success(out, monkeypatch, rivals_part):
    run = partial(st.tokenize, folder=out, tokenizer="bytes")
    rival = partial(run, [{"text": "theirs"}] * 2, part=rivals_part, overwrite=True)
    once_after(job, "write_share", rival, monkeypatch)
    with pytest.raises(st.StorageError, match="Another writer"):
        run([{"text": "ours"}] * 2, part="0/2")
    if rivals_part:
        rival(part="1/2")
    assert texts_in(out) == ["theirs"] * 2


def test_a_part_whose_job_another_part_has_just_completed_reports_the_corpus(out, monkeypatch):
    run = partial(st.tokenize, [{"text": "one"}, {"text": "two"}], out, tokenizer="bytes")
    once_after(job, "write_share", partial(run, part="1/2"), monkeypatch)
    report = run(part="0/2")
    assert (report.num_records, len(report.corpora), report.missing_parts) == (2, 1, [])
    assert texts_in(out) == ["one", "two"]


@pytest.mark.parametrize("marker", ["train.swapping", "val.swapping"])
def test_a_rank_does_not_return_while_a_swap_keeps_readers_out(out, monkeypatch, runs, marker):
    monkeypatch.setenv("WORLD_SIZE", "2")
    texts = [f"{number}" for number in range(20)]
    rank = partial(st.tokenize, [{"text": text} for text in texts], out, tokenizer="bytes")

    def other_rank_stops_with_the_receipt_in_place():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            kill_before("remove", marker, patch)
            rank(val_fraction=0.5)
        assert (out / ".train.tokenized").exists() and (out / marker).exists()

    once_after(once, "complete_swaps", other_rank_stops_with_the_receipt_in_place, monkeypatch)
    rank(val_fraction=0.5)
    assert {*texts_in(out, split="train"), *texts_in(out, split="val")} == {*texts}
    assert len(runs) == 1


def test_parts_that_start_and_finish_together_all_succeed(out):
    records = [{"text": f"{number}"} for number in range(24)]
    with ThreadPoolExecutor(8) as parts:
        run = partial(st.tokenize, records, out, tokenizer="bytes")
        reports = [*parts.map(lambda number: run(part=(number, 8)), range(8))]
    assert any(report.corpora for report in reports)
    assert texts_in(out) == [record["text"] for record in records]
    assert not [*out.glob(".*.drafts")]


def test_every_rank_hears_of_a_bad_record(out, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with ThreadPoolExecutor(2) as ranks:
        records = [{"text": "one"}, {"id": 2}]
        calls = [ranks.submit(st.tokenize, records, out, tokenizer="bytes") for _ in range(2)]
    assert all("record 2" in str(call.exception()) for call in calls)


def test_ranks_that_were_killed_do_not_hold_up_the_next_run(save, out, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(locks, "SILENT_S", 0.4)
    save("out/.train.tokenizing", b"killed")
    save("out/.train.tokenizing~", b"killed while taking over")
    st.tokenize([{"text": "one"}], out, tokenizer="bytes")
    assert texts_in(out) == ["one"]
    assert not (out / ".train.tokenizing").exists()


ON_EACH_RANK = """
import os, pathlib, sys
import streamtok as st
from streamtok.prepare.tokenizing import job

out, write_share = pathlib.Path(sys.argv[1]), job.write_share

def noted(*arguments, **options):
    (out.parent / f"worker-{os.environ['RANK']}").touch()
    return write_share(*arguments, **options)

job.write_share = noted
report = st.tokenize([{"text": "one"}] * 1000, out, tokenizer="bytes")
assert report.num_records == 1000 and len(st.open_corpus(out)) == 3000
"""


@pytest.mark.slow
def test_under_torchrun_one_rank_works_and_all_get_the_corpus(save, out, tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = save("job.py", ON_EACH_RANK.encode())
    result = subprocess.run([*command, script, out], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert len([*tmp_path.glob("worker-*")]) == 1
