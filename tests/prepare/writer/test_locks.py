import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import streamtok as st
from streamtok.prepare.writer import locks
from streamtok.prepare.writer.folders import open_folder
from tests.prepare.writer.helpers import contents, names_in, seen

HOLDER = """
import sys
from streamtok.prepare.writer.folders import open_folder
from streamtok.prepare.writer.locks import locked
with locked(open_folder(sys.argv[1], None), ".train.lock"):
    print(flush=True)
    input()
"""


def test_the_lock_of_a_process_on_this_machine_is_taken_only_once_it_has_ended(tmp_path, impatient):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(st.StorageError, match=r"\.train\.lock is the lock"):
            st.write(tmp_path, [[1]], dtype="uint16")
        holder.kill()
    st.write(tmp_path, [[1]], dtype="uint16")
    assert (seen(tmp_path), len(contents(tmp_path))) == ([[1]], 4)


@pytest.mark.parametrize("holder", [b"", b"another machine\n999999999\ntoken\n"])
def test_any_other_silent_lock_is_for_the_user_to_delete(tmp_path, impatient, holder):
    (tmp_path / ".train.lock").write_bytes(holder)
    with pytest.raises(st.StorageError, match="delete that file"):
        st.write(tmp_path, [[1]], dtype="uint16", overwrite=True)
    assert contents(tmp_path) == {".train.lock": holder}


@pytest.mark.parametrize("namespaces", [("pid:[1]", "pid:[2]"), (OSError, OSError)])
def test_a_holder_in_another_container_of_this_name_is_not_taken_for_dead(
    tmp_path, impatient, monkeypatch, namespaces
):
    """Its process id, which is ours, says nothing here. Nor does it where /proc is hidden."""
    with monkeypatch.context() as patch:
        patch.setattr(locks.os, "readlink", Mock(side_effect=namespaces[:1]))
        patch.setattr(locks, "_UNKNOWN_MACHINE", "another process's")
        with locks.locked(open_folder(tmp_path, None), ".train.lock"):
            holder = (tmp_path / ".train.lock").read_bytes()
    (tmp_path / ".train.lock").write_bytes(holder)
    monkeypatch.setattr(locks.os, "readlink", Mock(side_effect=itertools.repeat(namespaces[1])))
    with pytest.raises(st.StorageError, match="delete that file"):
        st.write(tmp_path, [[1]], dtype="uint16")


def test_a_holder_that_is_alive_is_waited_for_however_long_it_takes(tmp_path, monkeypatch):
    """The waiter's clock moves only once the lock has been renewed, so no stall can fail this."""
    folder, clock, has_waited = open_folder(tmp_path, None), Mock(), threading.Event()
    clock.ctime.side_effect, clock.monotonic.return_value = itertools.count(), 0

    def sleep(seconds):
        holder, deadline = folder.read(".train.lock"), time.monotonic() + 60
        while holder and folder.read(".train.lock") == holder and time.monotonic() < deadline:
            time.sleep(0.001)
        clock.monotonic.return_value += locks.SILENT_S + 1
        if clock.sleep.call_count == 3:
            has_waited.set()

    clock.sleep.side_effect = sleep
    monkeypatch.setattr(locks, "time", clock)
    monkeypatch.setattr(locks, "BEAT_S", 0.01)
    with ThreadPoolExecutor() as threads, locks.locked(folder, ".train.lock"):
        write = threads.submit(st.write, tmp_path, [[1]], dtype="uint16")
        write.add_done_callback(lambda _: has_waited.set())
        has_waited.wait()
        assert not write.done()
    write.result()
    assert seen(tmp_path) == [[1]]


@pytest.mark.parametrize("moment", ["put_first", "start"])
def test_ctrl_c_just_after_a_lock_is_created_leaves_no_lock(tmp_path, monkeypatch, moment):
    folder, threads = open_folder(tmp_path, None), threading.enumerate()
    owner = type(folder) if moment == "put_first" else threading.Thread
    real = getattr(owner, moment)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, moment, interrupted)
    with pytest.raises(KeyboardInterrupt), locks.locked(folder, "lock"):
        pass
    assert contents(tmp_path) == {}
    assert {*threading.enumerate()} <= {*threads}


def test_of_many_who_find_a_dead_lock_one_holds_it_at_a_time(place):
    url, options = place
    folder, inside = open_folder(url, options.get("storage_options")), threading.Lock()
    with locks.locked(folder, "lock"):
        dead = folder.read("lock")
    folder.put("lock", dead)

    def is_alone(_):
        with locks.locked(folder, "lock"):
            if alone := inside.acquire(blocking=False):
                folder.files()
                inside.release()
        return alone

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(is_alone, range(12)))
    assert names_in(url, options) == []
