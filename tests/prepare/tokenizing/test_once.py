"""A job is done once: not again for the same input, and on one rank of several."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import streamtok as st
from streamtok.prepare.tokenizing import job, once
from streamtok.prepare.writer import swap
from tests.prepare.tokenizing.helpers import chat, jsonl, texts_in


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


def test_a_generator_may_fill_one_dict_again(out):
    def records(record):
        for record["text"] in ("one", "two"):
            yield record

    st.tokenize(records({}), out, tokenizer="bytes")
    assert texts_in(out) == ["one", "two"]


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
    monkeypatch.setattr(swap, "SILENT_S", 0.4)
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
