"""A lock in a folder: a file that is created only if there is none, and that its holder renews.

A holder that falls silent may only have stalled, and no store can refuse what it does on waking.
So its lock is removed only if its process is known to have ended, or else by the user.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamtok.errors import StorageError
from streamtok.prepare.writer.folders import Folder

POLL_S, BEAT_S, SILENT_S = 0.5, 5.0, 30.0
_tokens_in_use: set[str] = set()
_UNKNOWN_MACHINE = secrets.token_hex(8)


@contextmanager
def locked(folder: Folder, file: str, *, is_advisory: bool = False) -> Iterator[None]:
    """A lock that `is_advisory` only saves work, so it is taken from a silent holder."""
    token, is_over = secrets.token_hex(8), threading.Event()
    ours = f"{_machine()}\n{os.getpid()}\n{token}\n"

    def beat() -> None:
        while not is_over.wait(BEAT_S):
            with suppress(StorageError):  # The work itself will say if the folder has gone.
                folder.put(file, f"{ours}{time.ctime()}".encode())

    thread = threading.Thread(target=beat, name="streamtok-lock", daemon=True)
    _tokens_in_use.add(token)
    try:  # Taking it may fail, or be interrupted, after the file has been created.
        _take(folder, file, ours.encode(), is_advisory)
        thread.start()
        yield
    finally:
        is_over.set()
        try:
            if thread.is_alive():
                thread.join()
            if (folder.read(file) or b"").startswith(ours.encode()):
                folder.remove(file)
        finally:
            _tokens_in_use.remove(token)


def _take(folder: Folder, file: str, ours: bytes, is_advisory: bool) -> None:
    seen, seen_at = None, time.monotonic()
    while (holder := folder.read(file) or folder.put_first(file, ours)) != ours:
        if holder != seen:
            seen, seen_at = holder, time.monotonic()
        is_silent = time.monotonic() - seen_at > SILENT_S
        if holder is not None and (_has_ended(holder) or (is_silent and is_advisory)):
            # One at a time, or the second to remove it would remove the lock of the first.
            with locked(folder, f"{file}~", is_advisory=is_advisory):
                if folder.read(file) == holder:
                    folder.remove(file)
        elif is_silent:
            raise StorageError(
                f"{folder.url(file)} is the lock of a writer that has stalled or was killed. Make "
                "sure that it is no longer running, delete that file, and run this write again."
            )
        else:
            time.sleep(POLL_S)


def _has_ended(holder: bytes) -> bool:
    match holder.decode(errors="replace").split("\n"):
        case [machine, pid, token, _] if machine == _machine():
            if int(pid) == os.getpid():
                return token not in _tokens_in_use
            try:
                os.kill(int(pid), 0)
            except OSError as error:
                return isinstance(error, ProcessLookupError)
    return False


def _machine() -> str:
    """Name the processes that this one can see. Machines and containers may share a host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return _UNKNOWN_MACHINE
