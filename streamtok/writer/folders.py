"""The few things a write does to a folder, locally or in a store. Failures are `StorageError`."""

import contextlib
import errno
import fcntl
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import aiofiles
from anyio.from_thread import start_blocking_portal

from streamtok.errors import StorageError, printable
from streamtok.storage import File, Session, Store, open_filesystem, with_session
from streamtok.storage.files import split_url

Append = Callable[[bytes], None]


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

    def files(self, subfolder: str = "") -> dict[str, File]:
        async def listed(session: Session) -> list[File] | None:
            backend = await session.backend(self.store)
            return await backend.list(f"{self.path}/{subfolder}".removesuffix("/"), recursive=False)

        files = with_session(listed)
        if files is None:
            raise StorageError(
                f"{self.url(subfolder)} cannot be listed, so a write might replace what is there. "
                "Check the right to list it, and that it holds no broken links."
            )
        return {file.name: file for file in files}

    def read(self, file: File) -> bytes:
        return bytes(with_session(lambda session: session.read(file, 0, file.size)))

    @abstractmethod
    def locked(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Keep other writers of the corpus `name` out, if the store is able to."""

    @abstractmethod
    def create(self, name: str) -> contextlib.AbstractContextManager[Append]:
        """Write a file from start to end. It is safely stored once the block ends."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Store a small file, which appears whole or not at all."""

    @abstractmethod
    def move(self, old_name: str, new_name: str) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def remove_subfolder(self, name: str) -> None: ...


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
                raise StorageError(
                    f"Another writer is writing {name!r} in {self.url()}. Write from one rank "
                    "only, or give each writer a name of its own."
                )
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Append]:
        path = Path(self.path, name)
        with start_blocking_portal() as portal:
            with self._reporting(name):
                path.parent.mkdir(exist_ok=True)
                file = portal.call(aiofiles.open(path, "wb").__aenter__)
            last: Future[Any] = portal.start_task_soon(file.flush)

            def append(data: bytes) -> None:
                """Write one piece in the background while the caller prepares the next."""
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
        path = Path(self.path, name)
        draft = path.with_name(f".{path.name}.draft")
        with self._reporting(name):
            path.parent.mkdir(exist_ok=True)
            try:
                with draft.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def move(self, old_name: str, new_name: str) -> None:
        with self._reporting(new_name):
            os.replace(Path(self.path, old_name), Path(self.path, new_name))

    def remove(self, name: str) -> None:
        with self._reporting(name):
            Path(self.path, name).unlink(missing_ok=True)

    def remove_subfolder(self, name: str) -> None:
        for leftover in self.files(name):
            self.remove(f"{name}/{leftover}")
        with contextlib.suppress(OSError):
            os.rmdir(Path(self.path, name))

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
    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        with self._reporting(""):
            self._filesystem = open_filesystem(self.store)
        yield  # Object stores have no lock that a killed holder gives up.

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Append]:
        with self._reporting(name):
            self._make_parent(name)
            file = self._filesystem.open(self._address(name), "wb")

        def append(data: bytes) -> None:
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

    def move(self, old_name: str, new_name: str) -> None:
        with self._reporting(new_name):
            self._filesystem.cp_file(self._address(old_name), self._address(new_name))
        self.remove(old_name)

    def remove(self, name: str) -> None:
        with self._reporting(name), contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self._address(name))

    def remove_subfolder(self, name: str) -> None:
        for leftover in self.files(name):
            self.remove(f"{name}/{leftover}")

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
