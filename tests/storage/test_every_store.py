"""Promises that hold wherever the data lies."""

import gc
import pickle
from multiprocessing.reduction import ForkingPickler
from urllib.parse import quote

import pytest

from streamtok.errors import DataError, StorageError
from streamtok.storage import Listing, Read, Store, open_filesystem, with_session
from tests.storage.helpers import CLOUDS, DATA, match, open_file, read, read_in_parts


def test_ranges_hold_the_stored_bytes_even_after_pickling(place):
    name = "café +%20 #1.bin"
    place.put(name, DATA)
    file = open_file(f"{place.url}/{quote(name) if 'http' in place.url else name}", place.options)
    assert read_in_parts(pickle.loads(ForkingPickler.dumps(file)), 7) == DATA


def test_a_large_read_lands_whole_and_is_then_decoded_once(place):
    data = DATA * 90
    place.put("a.bin", data)
    file = open_file(f"{place.url}/a.bin", place.options)
    buffer, seen = bytearray(len(data) - 3), []
    reads = [Read(file, 3, memoryview(buffer), lambda: seen.append(buffer == data[3:]))]
    with_session(lambda session: session.fill(reads))
    assert seen == [True]


@pytest.mark.parametrize("change", ["replaced", "truncated", "grown", "deleted"])
def test_a_file_that_changes_after_opening_is_an_error_naming_it(place, change):
    place.put("a.bin", DATA)
    file = open_file(f"{place.url}/a.bin", place.options)
    if change == "deleted":
        place.delete("a.bin")
    else:
        place.put(
            "a.bin", {"replaced": DATA[::-1], "truncated": DATA[:500], "grown": DATA * 2}[change]
        )
    if place.url.startswith("hf:"):  # The commit that was opened is still there.
        assert read(file) == DATA[1_000:3_000]
        return
    with pytest.raises(
        StorageError, match="deleted" if change == "deleted" else "changed"
    ) as error:
        read(file)
    assert f"{place.url}/a.bin" in str(error.value)


def test_sidecars_are_found_and_missing_or_empty_files_are_told_apart(place):
    place.put("a.bin", DATA)
    place.put("a.idx", b"")

    async def look(session):
        listing = Listing(session, place.options)
        (file,) = (await listing.match(f"{place.url}/a.bin")).files
        missing = await listing.match(f"{place.url}/b.bin")
        return await listing.beside(file, "a.idx"), await listing.beside(file, "a.x"), missing.files

    empty, *missing = with_session(look)
    assert (empty.size, missing) == (0, [None, []])


@pytest.mark.parametrize("place", ["local", "s3", "memory", "fake", *CLOUDS], indirect=True)
def test_folders_and_globs_name_the_same_files_in_the_same_order_on_every_store(place):
    names = ["s[1].bin", "s1.bin", "sub/t_1.bin", "sub/deep/t_3.npy", "t_2.bin", "t_10.bin"]
    for name in [*names, ".cache/t_0.bin"]:
        place.put(name, b"xx")
    expected = {
        "": ["s1.bin", "s[1].bin", "sub/deep/t_3.npy", "sub/t_1.bin", "t_2.bin", "t_10.bin"],
        "/t_*.bin": ["t_2.bin", "t_10.bin"],
        "/t_?.bin": ["t_2.bin"],
        "/**/t_*.bin": ["sub/t_1.bin", "t_2.bin", "t_10.bin"],
        "/su*": ["sub/deep/t_3.npy", "sub/t_1.bin"],
        "/sub/": ["deep/t_3.npy", "t_1.bin"],
        "/s[1].bin": ["s[1].bin"],
        "/s[0-9].bin": ["s1.bin"],
        "/su[a-c]/de?p/*": ["sub/deep/t_3.npy"],
        "/su": [],
        "/none/*": [],
    }

    async def look(session):
        listing = Listing(session, place.options)
        return await listing.match_all([place.url + pattern for pattern in expected])

    found = [[m.relative(file) for file in m.files] for m in with_session(look)]
    assert dict(zip(expected, found, strict=True)) == expected


def test_a_range_outside_the_file_is_refused_before_any_memory_is_taken(tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    with pytest.raises(DataError, match="points at bytes"):
        read(open_file(tmp_path / "a.bin"), 0, 1 << 60)


def test_one_dict_of_options_serves_several_protocols(s3, s3_url, web):
    options = s3.storage_options | {"headers": {"X-Key": "flat"}, "https": {"cookies": {"k": "v"}}}
    assert read(open_file(s3_url, options)) == read(open_file(f"{web.endpoint}/a.bin", options))
    headers = web.requests[-1][1]
    assert (headers["X-Key"], headers["Cookie"]) == ("flat", "k=v")
    assert s3.storage_options["secret"] not in str(web.requests)


def test_the_plain_filesystem_writes_and_may_be_collected_on_any_loop(s3, caplog):
    gc.collect()
    caplog.clear()  # Of what the garbage of earlier tests had to say.
    url = f"{s3.new_prefix()}/written.bin"
    held = [open_filesystem(Store("s3", {"s3": s3.storage_options}))]
    held[0].pipe_file(url, DATA)
    file = open_file(url, s3.storage_options)

    async def work(session):
        held.clear()
        gc.collect()
        return await session.read(file, 0, 10)

    assert with_session(work) == DATA[:10]
    gc.collect()
    assert not caplog.text


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("nonesuch://bucket/a.bin", StorageError, "does not know it"),
        ("simplecache::memory://a.bin", ValueError, "no chain"),
        ("s3://arn:aws:s3:us-west-2:1:accesspoint/tokens/a.bin", ValueError, "by its alias"),
        ("fake://buck*/a.bin", ValueError, "Name the bucket"),
    ],
)
def test_a_url_that_cannot_work_says_why(source, error, words):
    with pytest.raises(error, match=words):
        match(source)


@pytest.mark.parametrize("place", ["s3", "http", "memory"], indirect=True)
def test_views_hold_their_ranges_and_cannot_be_written_to(place):
    data = DATA * 90
    place.put("a.bin", data)
    file = open_file(f"{place.url}/a.bin", place.options)
    ranges = [(5, 70_000), (1, len(data)), (0, 1)]
    views = with_session(lambda session: session.view([(file, *span) for span in ranges]))
    assert [bytes(view) for view in views] == [data[start:stop] for start, stop in ranges]
    assert all(view.readonly for view in views)


@pytest.mark.parametrize("place", ["local", "s3", "memory", "fake", *CLOUDS], indirect=True)
def test_a_name_with_no_suffix_may_still_be_a_file(place):
    place.put("tokens", DATA)
    found = match(f"{place.url}/tokens", place.options)
    assert (found.kind, [file.size for file in found.files]) == ("file", [len(DATA)])
