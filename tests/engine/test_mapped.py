"""Local files that change while their blocks are mapped, and mounts that fail for a moment."""

import errno
import os
import shutil
from itertools import islice

import numpy as np
import pytest

import streamtok as st
from streamtok.storage import local
from tests.formats import writers
from tests.support.http_server import HttpServer
from tests.support.resources import wait_until

TOKENS = np.arange(2_000_001, dtype=np.uint32)


@pytest.fixture
def mapped(monkeypatch):
    """Map files whatever the temporary folder is on, and list the ranges."""
    ranges, map_ranges = [], local.map_ranges
    monkeypatch.setattr(local, "is_on_local_disk", lambda descriptor: True)
    monkeypatch.setattr(
        local,
        "map_ranges",
        lambda *arguments: ranges.extend(arguments[2]) or map_ranges(*arguments),
    )
    return ranges


def begun(source, mapped, **options):
    """Return a pipeline and its iterator, after one batch and once everything is mapped."""
    rows = st.windows(st.open_corpus(source, **options), 2000)
    loader = st.Pipeline(rows, 10, output="numpy", prefetch=2, shuffle=st.Lanes(20, 50))
    batches = iter(loader)
    next(batches)
    wait_until(lambda: loader.stats().bytes_fetched >= TOKENS.nbytes and mapped)
    return loader, batches


def is_right(batch):
    return np.array_equal(batch["targets"], batch["inputs"][:, :1] + 1 + np.arange(2000))


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(TOKENS.nbytes))
    os.utime(path, (1, 1))


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 40), overwrite, os.remove])
def test_a_mapped_shard_that_changes_is_a_storage_error_and_no_wrong_batch(
    tmp_path, mapped, damage
):
    TOKENS.tofile(tmp_path / "train.bin")
    loader, batches = begun(tmp_path, mapped, dtype="uint32")
    wait_until(lambda: loader.stats().queue_depths["ready"] == 2)
    damage(tmp_path / "train.bin")
    assert all(map(is_right, islice(batches, 2)))
    with pytest.raises(st.StorageError, match=r"train\.bin"):
        next(batches)
    assert loader.step == 3


def test_a_mapped_shard_with_checksums_may_be_touched_or_copied_again(tmp_path, mapped):
    st.write(tmp_path, [TOKENS], dtype="uint32")
    (path,) = tmp_path.glob("*.bin")
    _, batches = begun(tmp_path, mapped)
    os.utime(path, (1, 1))
    assert all(map(is_right, islice(batches, 10)))
    os.replace(shutil.copy(path, tmp_path / ".copy"), path)
    assert sum(map(is_right, batches)) == 89


def test_a_cache_that_is_cleared_while_it_is_mapped_is_made_again(tmp_path, mapped):
    writers.mds(tmp_path, [{"tokens": [TOKENS]}], {"tokens": "ndarray:uint32"}, compression="zstd")
    with HttpServer(tmp_path) as server:
        _, batches = begun(f"{server.endpoint}/index.json", mapped, cache_dir=tmp_path / ".cache")
        shutil.rmtree(tmp_path / ".cache")
        assert [*map(is_right, batches)] == [True] * 99
        assert [*tmp_path.glob(".cache/*/tokens")]


def test_a_cleared_cache_does_not_disturb_the_other_sources_of_a_mixture(tmp_path, mapped):
    sources = {}
    for name, compression in ("packed", "zstd"), ("plain", None):
        (folder := tmp_path / name).mkdir()
        samples = {"tokens": np.array_split(TOKENS[:200_001], 7)}
        writers.mds(folder, [samples], {"tokens": "ndarray:uint32"}, compression=compression)
        sources[name] = st.windows(st.open_corpus(folder, cache_dir=tmp_path / ".cache"), 2000)
    loader = st.Pipeline(st.mix(sources), 10, output="numpy")
    assert is_right(loader.peek())
    shutil.rmtree(tmp_path / ".cache")
    assert [*map(is_right, islice(loader, 20))] == [True] * 20


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A file on a mount: the sizes of its reads, and the errors that the next ones meet."""
    TOKENS.tofile(tmp_path / "train.bin")
    corpus = st.open_corpus(tmp_path, dtype="uint32", patience_s=0.5)
    sizes, errors, preadv = [], [], os.preadv

    def read(descriptor, buffers, offset):
        if errors:
            raise OSError(number := errors.pop(), os.strerror(number))
        sizes.append(buffers[0].nbytes)
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(local, "is_on_local_disk", lambda descriptor: False)
    monkeypatch.setattr(os, "preadv", read)
    rows = st.windows(corpus, 2000)
    return st.Pipeline(rows, 10, output="numpy", shuffle=st.Lanes(4, 50)), sizes, errors


def test_a_mount_gets_large_reads_and_a_passing_error_is_retried(mount):
    loader, sizes, errors = mount
    errors += [errno.ESTALE, errno.EIO, errno.ETIMEDOUT]
    assert sum(map(is_right, loader)) == 100
    assert loader.stats().retries == 3
    assert len(sizes) <= 20


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
def test_a_lasting_error_ends_the_loop_and_only_some_are_waited_for(mount, number):
    loader, _, errors = mount
    errors += [number] * 1000
    with pytest.raises(st.StorageError, match=os.strerror(number)):
        next(iter(loader))
    assert (loader.stats().retries > 0) == (number == errno.EIO)
