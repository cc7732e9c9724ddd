"""The few things a write does to a folder, locally or in a store. Failures are `StorageError`."""

import contextlib
import errno
import fcntl
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any

import aiofiles
from anyio.from_thread import start_blocking_portal

from streamtok.errors import StorageError, printable
from streamtok.storage import Store, open_filesystem
from streamtok.storage.files import split_url

Append = Callable[[bytes | memoryview], None]

_CALLS_AT_ONCE = 32


class OtherWriterError(StorageError):
    def __init__(self, folder: "Folder", name: str) -> None:
        super().__init__(
            f"Another writer is writing {name!r} in {folder.url()}, or has just done so. Write "
            "from one rank only, or give each writer a name of its own."
        )


def open_folder(
    location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> "Folder":
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"folder must be a path or URL, not {type(location).__name__}.")
    if location == "":
        raise ValueError('folder is empty. Pass a path or URL, or "." for the current folder.')
    protocol, path = split_url(location)
    store = Store(protocol, dict(storage_options or {}))
    if store.is_http:
        raise ValueError("HTTP URLs can only be read. Write to a local folder or a bucket.")
    return (LocalFolder if store.is_local else RemoteFolder)(store, path.rstrip("/"))


def safe_reason(error: Exception, store: Store) -> str:
    """Describe another library's exception without the credentials that it may quote."""
    from streamtok.storage.remote.failures import redact  # It imports aiohttp.

    return redact(f"{type(error).__name__}: {error}".rstrip(":. "), store)


class Folder(ABC):
    """Methods take names relative to the folder, which may start with a subfolder."""

    def __init__(self, store: Store, path: str) -> None:
        self.store = store
        self.path = path

    def url(self, name: str = "") -> str:
        return self.store.url(f"{self.path}/{name}".removesuffix("/"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.path)

    def locked(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Refuse a second writer of `name` at once, if the store can. Nothing else relies on it."""
        return contextlib.nullcontext()

    def move_all(self, moves: Mapping[str, str]) -> None:
        self._for_each(lambda old_name: self.move(old_name, moves[old_name]), moves)

    def remove_all(self, names: Iterable[str]) -> None:
        self._for_each(self.remove, names)

    def remove_if_empty(self, subfolder: str) -> None:  # noqa: B027
        """Buckets have no folders."""

    @abstractmethod
    def files(self, subfolder: str = "") -> dict[str, int]:
        """Return the size of each file."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return a small file, or None if it is not there."""

    @abstractmethod
    def create(self, name: str) -> contextlib.AbstractContextManager[Append]:
        """Write a file from start to end. It is safely stored once the block ends."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Store a small file, which appears whole or not at all."""

    @abstractmethod
    def put_first(self, name: str, data: bytes) -> bytes | None:
        """Like `put`, unless there is such a file. Return what the file then holds."""

    @abstractmethod
    def move(self, old_name: str, new_name: str) -> None:
        """Rename a file, if it is there."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it is there."""

    def _for_each(self, work: Callable[[str], None], names: Iterable[str]) -> None:
        for name in names:
            work(name)


class LocalFolder(Folder):
    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        path = Path(self.path, f".{name}.lock")
        with self._reporting(""):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = path.open("ab")
        with lock:
            # The system drops this lock if its holder is killed.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                taken = not os.path.samestat(os.fstat(lock.fileno()), path.stat())
            except OSError as error:  # Some cluster filesystems have no locks at all.
                taken = error.errno in (errno.EAGAIN, errno.EACCES, errno.ENOENT)
            if taken:
                raise OtherWriterError(self, name)
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def files(self, subfolder: str = "") -> dict[str, int]:
        sizes = {}
        with self._reporting(subfolder), contextlib.suppress(FileNotFoundError):
            for entry in [*os.scandir(Path(self.path, subfolder))]:
                with contextlib.suppress(FileNotFoundError):  # Other writers' files come and go.
                    if not entry.is_dir():
                        sizes[entry.name] = entry.stat(follow_symlinks=False).st_size
        return sizes

    def read(self, name: str) -> bytes | None:
        with self._reporting(name), contextlib.suppress(FileNotFoundError):
            return Path(self.path, name).read_bytes()
        return None

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Append]:
        path = Path(self.path, name)
        with start_blocking_portal() as portal:
            with self._reporting(name):
                path.parent.mkdir(exist_ok=True)
                file = portal.call(aiofiles.open(path, "wb").__aenter__)
            last: Future[Any] = portal.start_task_soon(file.flush)

            def append(data: bytes | memoryview) -> None:
                """Write one chunk in the background while the caller prepares the next."""
                nonlocal last
                with self._reporting(name):
                    last.result()
                last = portal.start_task_soon(file.write, data)

            try:
                yield append
                with self._reporting(name):
                    last.result()
                    portal.call(file.flush)
                    # Or a power cut could leave a manifest that describes files of zeros.
                    os.fsync(file.fileno())
            finally:
                wait([last])
                with contextlib.suppress(OSError):  # Closing would repeat a failed write's error.
                    portal.call(file.close)

    def put(self, name: str, data: bytes) -> None:
        with self._stored_aside(name, data) as aside:
            aside.replace(Path(self.path, name))

    def put_first(self, name: str, data: bytes) -> bytes | None:
        path = Path(self.path, name)
        with self._stored_aside(name, data) as aside, contextlib.suppress(FileExistsError):
            try:
                os.link(aside, path)
            except OSError:  # Mounted buckets and exFAT have no links.
                with path.open("xb") as file:
                    file.write(data)
        return self.read(name)

    def move(self, old_name: str, new_name: str) -> None:
        with self._reporting(new_name), contextlib.suppress(FileNotFoundError):
            os.replace(Path(self.path, old_name), Path(self.path, new_name))

    def remove(self, name: str) -> None:
        with self._reporting(name):
            Path(self.path, name).unlink(missing_ok=True)

    def remove_if_empty(self, subfolder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(Path(self.path, subfolder))

    @contextlib.contextmanager
    def _stored_aside(self, name: str, data: bytes) -> Iterator[Path]:
        # Not in the subfolder, which another writer may be emptying.
        aside = Path(self.path, f".{secrets.token_hex(8)}.draft")
        with self._reporting(name):
            aside.parent.mkdir(parents=True, exist_ok=True)
            try:
                with aside.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                Path(self.path, name).parent.mkdir(exist_ok=True)
                yield aside
            finally:
                aside.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Could not write {self.url(name)}: {printable(str(error.strerror or error))}. "
                "Check that its disk has room and that this user may write there."
            ) from error


class RemoteFolder(Folder):
    @cached_property
    def _filesystem(self) -> Any:
        return open_filesystem(self.store)

    def files(self, subfolder: str = "") -> dict[str, int]:
        entries = []
        with self._reporting(subfolder), contextlib.suppress(FileNotFoundError):
            self._filesystem.invalidate_cache()
            entries = self._filesystem.ls(self._address(subfolder).rstrip("/"), detail=True)
            self._filesystem.invalidate_cache()  # Or a later call would trust this listing.
        files = [entry for entry in entries if entry["type"] != "directory"]
        return {file["name"].rpartition("/")[2]: file["size"] for file in files}

    def read(self, name: str) -> bytes | None:
        with self._reporting(name), contextlib.suppress(FileNotFoundError):
            return self._filesystem.cat_file(self._address(name))
        return None

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Append]:
        with self._reporting(name):
            self._make_parent(name)
            file = self._filesystem.open(self._address(name), "wb")

        def append(data: bytes | memoryview) -> None:
            with self._reporting(name):
                file.write(data)

        try:
            yield append
            with self._reporting(name):
                file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()  # Or the parts already sent would be kept, and billed, unseen.
                file.closed = True
            raise

    def put(self, name: str, data: bytes) -> None:
        with self._reporting(name):
            self._make_parent(name)
            self._filesystem.pipe_file(self._address(name), data)

    def put_first(self, name: str, data: bytes) -> bytes | None:
        with self._reporting(name):
            self._make_parent(name)
            try:
                self._filesystem.pipe_file(self._address(name), data, mode="create")
            except Exception as error:
                # Stores word a failed condition in many ways, and a few have no conditions.
                code = getattr(error, "errno", None)
                if (found := self.read(name)) is not None:
                    return found
                if code == errno.ENOSYS:
                    self.put(name, data)
                elif code != errno.EINVAL and not isinstance(error, FileExistsError):
                    raise
        return self.read(name)

    def move(self, old_name: str, new_name: str) -> None:
        with self._reporting(new_name), contextlib.suppress(FileNotFoundError):
            # The `mv` of a bucket would list it first, and copy all the same.
            rename = (
                self._filesystem.cp_file if self._filesystem.async_impl else self._filesystem.mv
            )
            rename(self._address(old_name), self._address(new_name))
        self.remove(old_name)

    def remove(self, name: str) -> None:
        with self._reporting(name), contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self._address(name))

    def _for_each(self, work: Callable[[str], None], names: Iterable[str]) -> None:
        with ThreadPoolExecutor(_CALLS_AT_ONCE if self._filesystem.async_impl else 1) as threads:
            list(threads.map(work, names))

    def _address(self, name: str) -> str:
        return self._filesystem._strip_protocol(f"{self.store.protocol}://{self.path}/{name}")

    def _make_parent(self, name: str) -> None:
        # Buckets have no folders, and there `makedirs` would create a misspelt bucket.
        if not self._filesystem.async_impl:
            self._filesystem.makedirs(self._address(name).rpartition("/")[0], exist_ok=True)

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            reason = safe_reason(error, self.store)
            raise StorageError(
                f"Could not write {self.url(name)}: {reason}. Check that the bucket exists, and "
                "that the credentials may write to it."
            ) from None
