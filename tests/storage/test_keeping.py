"""`keep_bytes`: fetched data is kept on disk, within a bound, and is never stale or damaged."""

import multiprocessing
import os
import random
import resource
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from streamtok.storage import Store, with_session
from streamtok.storage.files import Keep
from tests.storage.helpers import open_file
from tests.support.http_server import HttpServer

MIB = 1 << 20
DATA = random.Random(1).randbytes(17 * MIB + 5)
BLOCK = 73 * 4096
WHOLE = [(start, min(start + BLOCK, len(DATA))) for start in range(0, len(DATA), BLOCK)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name in ("a.bin", "b.bin"):
        (folder / name).write_bytes(DATA)
    with HttpServer(folder) as server:
        yield server


def kept(server, cache_dir, most_bytes=64 * MIB, name="a.bin"):
    file = open_file(f"{server.endpoint}/{name}")
    return replace(file, store=Store("http", keep=Keep(cache_dir, most_bytes)))


def fetched(file, ranges=WHOLE, data=DATA):
    """Check some ranges, and return how many bytes had to be fetched for them."""

    async def work(session):
        views = await session.view([(file, *span) for span in ranges])
        assert all(view == data[a:b] for view, (a, b) in zip(views, ranges, strict=True))
        return session.traffic.bytes_fetched

    return with_session(work)


def segments(cache_dir):
    return sorted(cache_dir.glob("blocks-*/*-*"))


def size_of(cache_dir):
    return sum(path.stat().st_size for path in cache_dir.rglob("*") if path.is_file())


EDGES = some.builds(
    lambda edge, step: max(0, min(len(DATA) - 1, edge + step)),
    some.sampled_from([0, 4096, 8 * MIB, 16 * MIB, len(DATA)]),
    some.integers(-2, 2) | some.integers(-70_000, 70_000),
)


@settings(max_examples=20)
@given(spans=some.lists(some.tuples(EDGES, some.integers(1, 100_000)), min_size=1, max_size=8))
def test_any_ranges_are_right_and_are_fetched_only_once(server, tmp_path_factory, spans):
    file = kept(server, tmp_path_factory.mktemp("cache"))
    ranges = [(start, min(start + size, len(DATA))) for start, size in spans]
    assert fetched(file, ranges) > 0
    assert fetched(file, ranges[::-1]) == 0


def processes(count, **options):
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), **options)


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, processes])
def test_readers_that_fill_one_folder_at_once_keep_its_bound_and_serve_the_next(
    server, tmp_path, pool
):
    file = kept(server, tmp_path, 18 * MIB)
    with pool(4) as readers:
        assert sum(readers.map(fetched, [file] * 4)) >= len(DATA)
    assert fetched(file) == 0
    assert size_of(tmp_path) <= 18 * MIB


def test_what_does_not_fit_is_fetched_as_usual_and_displaces_nothing_in_use(server, tmp_path):
    file = kept(server, tmp_path, 9 * MIB)
    assert fetched(file) == len(DATA)
    assert fetched(file) == fetched(file) == len(DATA) - 8 * MIB
    assert size_of(tmp_path) <= 9 * MIB


def test_an_earlier_jobs_data_makes_way(server, tmp_path):
    fetched(kept(server, tmp_path, 18 * MIB))
    for path in segments(tmp_path):
        os.utime(path, (1e9, 1e9))
    later = kept(server, tmp_path, 18 * MIB, "b.bin")
    assert [fetched(later), fetched(later)] == [len(DATA), 0]
    assert size_of(tmp_path) <= 18 * MIB


@pytest.mark.parametrize("damage", ["flipped", "cut", "swapped", "noise", "removed"])
def test_damage_is_noticed_and_mended(server, tmp_path, damage):
    file = kept(server, tmp_path)
    fetched(file)
    first, second, _ = segments(tmp_path)
    stored = bytearray(first.read_bytes())
    stored[100_000] ^= 1
    if damage == "removed":
        shutil.rmtree(tmp_path)
    else:
        harmed = {"flipped": stored, "cut": stored[:5_000], "swapped": second.read_bytes()}
        first.write_bytes(harmed.get(damage, DATA[-len(stored) :]))
    assert fetched(file) > 0
    assert fetched(file) == 0


@pytest.mark.parametrize("validator", ["ETag", None])
def test_a_replaced_file_is_never_served_from_the_old_copy(tmp_path, validator):
    with HttpServer(tmp_path, validator=validator) as server:
        for written_at, data in enumerate([DATA[:100], DATA[100:200]]):
            (tmp_path / "a.bin").write_bytes(data)
            os.utime(tmp_path / "a.bin", (written_at, written_at))
            assert fetched(kept(server, tmp_path / "cache"), [(0, 100)], data) == 100


@pytest.mark.parametrize("has_segments", [False, True])
def test_a_full_disk_only_warns(server, tmp_path, caplog, has_segments):
    file = kept(server, tmp_path)
    if has_segments:
        fetched(file, [(0, 1), (8 * MIB, 8 * MIB + 1)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
    try:
        assert fetched(file) >= len(DATA) - 8192
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caplog.text.count("Could not keep") == 1
