"""Results worth keeping on disk. Each is whole or absent, however many processes build it.

Every builder fills a folder of its own and renames it, and the first wins. The lock only saves
the others the work: on some shared filesystems it does not reach other machines.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

import anyio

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
    try:
        root.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "ab") as lock:
            while _is_taken(lock):
                await anyio.sleep(_POLL_S)
            if not folder.is_dir():
                await _build_atomically(folder, build)
    except OSError as error:
        raise StorageError(
            f"Could not write to the cache in {printable(str(root))}: {error.strerror or error}. "
            "Free some space there, or pass a cache_dir that has room and can be written to."
        ) from error
    return folder


def _is_taken(lock: BinaryIO) -> bool:
    """Take the lock unless another has it. The system drops it if its holder is killed."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other error means that there are no locks here.
        return isinstance(error, BlockingIOError)
    return False


async def _build_atomically(folder: Path, build: Callable[[Path], Awaitable[None]]) -> None:
    draft = _new_draft(folder)
    draft.mkdir()
    try:
        await build(draft)
        await in_thread(lambda: _flush(draft))
        draft.rename(folder)
    except Exception:
        if not folder.is_dir():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    # What killed builders left. One that is alive fails, and then finds the result.
    for other in folder.parent.glob(f"{folder.name}.partial*"):
        with contextlib.suppress(OSError):
            shutil.rmtree(other.rename(_new_draft(folder)))


def _new_draft(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.partial-{secrets.token_hex(8)}")


def _flush(folder: Path) -> None:
    # Without this, a power cut could leave the final name on files of zeros.
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
