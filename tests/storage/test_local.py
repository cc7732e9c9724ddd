import os

import pytest

from streamtok.errors import StorageError
from tests.storage.helpers import DATA, match, open_file, read, read_in_parts


def test_links_are_followed_but_loops_and_pipes_are_not(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "a.bin").write_bytes(b"xx")
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "linked").symlink_to(tmp_path / "real")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    found = match(folder)
    assert [found.relative(file) for file in found.files] == ["linked/a.bin"]


def test_a_dangling_link_stops_a_folder_but_not_its_neighbour(tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    (tmp_path / "b.bin").symlink_to(tmp_path / "gone")
    with pytest.raises(StorageError, match=r"b\.bin"):
        match(tmp_path)
    assert open_file(tmp_path / "a.bin").size == len(DATA)


def test_a_file_swapped_for_one_of_equal_size_and_time_is_noticed(tmp_path):
    for name, data in [("a.bin", DATA), ("new", DATA[::-1])]:
        (tmp_path / name).write_bytes(data)
        os.utime(tmp_path / name, (1e9, 1e9))
    file = open_file(tmp_path / "a.bin")
    (tmp_path / "new").replace(tmp_path / "a.bin")
    with pytest.raises(StorageError, match="changed"):
        read(file)


def test_more_reads_than_one_thread_hop_takes_all_arrive(tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    assert read_in_parts(open_file(f"file://{tmp_path}/a.bin"), 2_000) == DATA


def test_a_file_name_cannot_steer_the_terminal(tmp_path):
    path = tmp_path / "a\x1b[2J.bin"
    path.write_bytes(DATA)
    file = open_file(path)
    path.unlink()
    with pytest.raises(StorageError) as error:
        read(file)
    assert "\x1b" not in str(error.value)
