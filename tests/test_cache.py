"""Whatever happens to a file in the cache, and whenever, the rows are right and nothing fails."""

import fcntl
import pickle
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamtok as st
from streamtok.cache import cached
from streamtok.storage import with_session
from tests.formats import writers as w
from tests.support.http_server import HttpServer

DOCS = w.documents(lengths=np.random.default_rng(0).integers(2, 60, 1500))
MASKS = [(doc % 3 > 0).astype(np.int8) for doc in DOCS]


def packed(corpus):
    return st.packed(corpus, 64, pad_id=0)


def selection(folder, cache):
    if not folder.exists():
        st.write(folder, DOCS, dtype="uint16")
    return packed(st.open_corpus(folder, cache_dir=cache).select(lambda d: d["length"] > 20))


def scanned(folder, cache):
    if not folder.exists():
        w.raw(folder / "a.bin", [np.append(doc, np.uint16(0)) for doc in DOCS])
    corpus = st.open_corpus(folder, dtype="uint16", eos_id=0, cache_dir=cache)
    return st.documents(corpus.select(np.arange(0, len(DOCS), 2)), 64, pad_id=0)


def unseen(folder, cache):
    rows = selection(folder, cache)
    pipeline = st.Pipeline(rows, 50, output="numpy")
    with pipeline:
        next(iter(pipeline))
    return st.windows(st.unseen(rows, pipeline.state_dict()).corpus, 64)


def parquet(folder, cache):
    if not folder.exists():
        w.table(folder / "a.parquet", {"input_ids": DOCS, "loss_mask": MASKS}, rows_per_batch=500)
    return packed(st.open_corpus(folder, cache_dir=cache))


def compressed(folder, cache):
    if not folder.exists():
        w.litdata(folder, [DOCS[:100], DOCS[100:]], compression="zstd")
    return st.windows(st.open_corpus(folder, cache_dir=cache), 64)


def scattered(folder, cache):
    if not folder.exists():
        columns = {"tokens": DOCS, "text": [b"x" * (n % 7) for n in range(len(DOCS))]}
        w.mds(folder, [columns], {"tokens": "ndarray", "text": "str"})
    return st.windows(st.open_corpus(folder, cache_dir=cache), 64)


KINDS = [selection, scanned, unseen, parquet, compressed, scattered]


def stream(rows, **options):
    for batch in st.Pipeline(rows, 128, output="numpy", last_batch="pad", **options):
        yield {key: array.tobytes() for key, array in batch.items()}


def files_in(cache):
    return [path for path in sorted(cache.glob("*/*")) if path.stat().st_size]


def flip(path, generator):
    offset = generator.randrange(path.stat().st_size)
    with path.open("r+b") as file:
        byte = path.read_bytes()[offset]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << generator.randrange(8)]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_in_any_file_changes_no_row(tmp_path, kind):
    data, cache, generator = tmp_path / "data", tmp_path / "cache", random.Random(1)
    rows = kind(data, cache)
    expected = [*stream(rows)]
    assert files_in(cache)
    for path in files_in(cache):
        flip(path, generator)
        assert [*stream(kind(data, cache))] == expected, f"{path}, before opening"
        flip(path, generator)
        assert [*stream(rows)] == expected, f"{path}, after opening"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", ["removed", "cut", "zeroed", "swapped"])
def test_rows_that_were_pickled_outlive_their_cache(tmp_path, kind, damage):
    cache = tmp_path / "cache"
    rows = kind(tmp_path / "data", cache)
    expected, files = [*stream(rows)], files_in(cache)
    contents = [path.read_bytes() for path in files]
    for nth, (path, content) in enumerate(zip(files, contents, strict=True)):
        harmed = {"cut": content[:-4], "zeroed": bytes(len(content))}
        path.write_bytes(harmed.get(damage, contents[nth - 1]))
    if damage == "removed":
        shutil.rmtree(cache)
    assert [*stream(pickle.loads(pickle.dumps(rows)))] == expected


@pytest.mark.parametrize("kind", [selection, parquet])
def test_damage_in_mid_run_changes_no_row(tmp_path, kind):
    cache, generator = tmp_path / "cache", random.Random(2)
    rows = kind(tmp_path / "data", cache)
    options = {"repeat": True, "prefetch": 1}
    clean = stream(rows, **options)
    expected = [next(clean) for _ in range(40)]
    clean.close()
    files, damaged = files_in(cache), stream(rows, **options)
    for step, batch in enumerate(expected):
        assert next(damaged) == batch
        for path in files if step % 10 == 0 else ():
            with open(f"{path.parent}.lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Damage to a file as it is mended is an error.
                flip(path, generator)
    damaged.close()


def test_ranks_that_meet_the_same_damage_mend_it_once(tmp_path, caplog):
    cache = tmp_path / "cache"
    rows = [parquet(tmp_path / "data", cache) for _ in range(3)]

    def share(rank):
        return [*stream(rows[rank], rank=rank, world_size=3)]

    expected = [*map(share, range(3))]
    (path,) = cache.glob("*/tokens")
    whole = path.read_bytes()
    w.overwrite(path, 0, whole[::-1])
    with ThreadPoolExecutor(3) as ranks:
        assert [*ranks.map(share, range(3))] == expected
    assert path.read_bytes() == whole
    assert caplog.text.count(f"{path.parent} is damaged") == 1


@pytest.mark.parametrize("kind", [selection, parquet])
def test_closing_a_pipeline_ends_the_mending_that_it_began(tmp_path, kind):
    def is_mending():
        return any(thread.name == "streamtok-io" for thread in threading.enumerate())

    rows = kind(tmp_path / "data", cache := tmp_path / "cache")
    (path,) = cache.glob("*/origins" if kind is selection else "*/tokens")
    path.unlink()
    with open(f"{path.parent}.lock") as lock, ThreadPoolExecutor(1) as loop:
        fcntl.flock(lock, fcntl.LOCK_EX)  # So the mending cannot end by itself.
        pipeline = st.Pipeline(rows, 8, output="numpy")
        loop.submit(list, pipeline)
        for is_awaited in True, False:
            deadline = time.monotonic() + 20
            while is_mending() != is_awaited and time.monotonic() < deadline:
                time.sleep(0.01)
            assert is_mending() == is_awaited
            time.sleep(0.2 * is_awaited)
            pipeline.close()


def test_opening_reads_no_more_of_a_copy_than_its_rows_need(tmp_path, caplog):
    compressed(tmp_path / "data", cache := tmp_path / "cache")
    path = max(cache.glob("*/ends"), key=lambda path: path.stat().st_size)
    w.overwrite(path, 5000, b"\xff")
    corpus = compressed(tmp_path / "data", cache).corpora[0]
    assert str(cache) not in caplog.text
    assert corpus.document_lengths().tolist() == [*map(len, DOCS)]
    assert f"{path.parent} is damaged" in caplog.text


def test_a_copy_is_not_mended_from_a_source_that_changed_unseen(tmp_path):
    docs, cache = [np.arange(9, dtype=np.int32)], tmp_path / "cache"
    with HttpServer(tmp_path, validator=None) as server:
        w.table(tmp_path / "a.arrow", {"input_ids": docs})
        corpus = st.open_corpus(f"{server.endpoint}/a.arrow", cache_dir=cache)
        w.table(tmp_path / "a.arrow", {"input_ids": [docs[0] + 1]})
        shutil.rmtree(cache)
        with pytest.raises(st.StorageError, match="the data has changed"):
            corpus.read(0, 9)


def test_a_finished_builder_removes_other_drafts_and_a_live_rival_takes_its_result(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("streamtok.cache._is_taken", lambda _: False)  # As on two machines.

    async def build(session, draft):
        (draft / "a").write_bytes(b"same")

    async def be_overtaken(session, draft):
        await build(session, draft)
        await cached(tmp_path, "kind", 1, build, session)
        assert not [*tmp_path.glob("*.partial-*")]

    entry = with_session(lambda session: cached(tmp_path, "kind", 1, be_overtaken, session))
    assert entry.read("a").tobytes() == b"same"
