"""Results worth keeping on disk. Each is built once per machine, and is whole or absent."""

import hashlib
import os
import re
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
import filelock

from streamtok.concurrency import in_thread
from streamtok.errors import StorageError, printable

_POLL_S = 0.05


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamtok"


def entry_pattern(cache_dir: Path | None) -> re.Pattern[str]:
    """Match the paths of what is kept here, which may lie inside a folder of shards."""
    root = os.path.abspath(cache_dir or default_cache_dir())
    return re.compile(rf"{re.escape(root)}/[^/]+-[0-9a-f]{{32}}[./]")


async def cached(
    cache_dir: Path | None, kind: str, key: object, build: Callable[[Path], Awaitable[None]]
) -> Path:
    """Return the folder for `key`, having `build` fill it first unless some process already has.

    The `repr` of `key` must cover all that the result depends on, its layout included.
    """
    root = cache_dir or default_cache_dir()
    folder = root / f"{kind}-{hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest()}"
    if folder.is_dir():
        return folder
    # The system drops this lock if its holder is killed, so nothing ever needs cleaning up.
    lock = filelock.FileLock(f"{folder}.lock", thread_local=False)
    try:
        root.mkdir(parents=True, exist_ok=True)
        while not _try_to_take(lock):
            await anyio.sleep(_POLL_S)
        try:
            if not folder.is_dir():
                await _build_atomically(folder, build)
        finally:
            lock.release()
    except OSError as error:
        raise StorageError(
            f"Could not write to the cache in {printable(str(root))}: {error.strerror or error}. "
            "Free some space there, or pass a cache_dir that has room and can be written to."
        ) from error
    return folder


def _try_to_take(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return False
    return True


async def _build_atomically(folder: Path, build: Callable[[Path], Awaitable[None]]) -> None:
    draft = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        await build(draft)
        await in_thread(lambda: _flush(draft))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _flush(folder: Path) -> None:
    # Without this, a power cut could leave the final name on files of zeros.
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
