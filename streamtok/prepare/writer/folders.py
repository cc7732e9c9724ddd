"""The few things a write does to a folder, locally or in a store. Failures are `StorageError`."""

import asyncio
import contextlib
import errno
import os
import secrets
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import aiofiles

from streamtok.errors import StorageError
from streamtok.storage import Store, open_filesystem
from streamtok.storage.failures import redact
from streamtok.storage.files import split_url

Append = Callable[[bytes | memoryview], None]

_CALLS_AT_ONCE = 32


def open_folder(
    location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> "Folder":
    if location == "":
        raise ValueError('folder is empty. Pass a path or URL, or "." for the current folder.')
    protocol, path = split_url(location)
    store = Store(protocol, dict(storage_options or {}))
    if store.is_http:
        raise ValueError("HTTP URLs can only be read. Write to a local folder or a bucket.")
    return (LocalFolder if store.is_local else Folder)(store, path.rstrip("/"))


def safe_reason(error: Exception, store: Store) -> str:
    """Describe another library's exception without the credentials that it may quote."""
    return redact(f"{type(error).__name__}: {error}".rstrip(":. "), store)


@dataclass
class Folder:
    """Methods take names relative to the folder, which may start with a subfolder."""

    store: Store
    path: str

    def url(self, name: str = "") -> str:
        return self.store.url(f"{self.path}/{name}".removesuffix("/"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.path)

    def files(self, subfolder: str = "") -> dict[str, int]:
        """Return the size of each file."""
        entries = []
        with self._reporting(subfolder), contextlib.suppress(FileNotFoundError):
            self._filesystem.invalidate_cache()
            entries = self._filesystem.ls(self._address(subfolder).rstrip("/"), detail=True)
            self._filesystem.invalidate_cache()  # Or a later call would trust this listing.
        files = [entry for entry in entries if entry["type"] != "directory"]
        return {file["name"].rpartition("/")[2]: file["size"] for file in files}

    def read(self, name: str) -> bytes | None:
        """Return a small file, or None if it is not there."""
        with self._reporting(name), contextlib.suppress(FileNotFoundError):
            return self._filesystem.cat_file(self._address(name))
        return None

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Append]:
        """Write a file from start to end. It is safely stored once the block ends."""
        with self._reporting(name):
            self._make_parent(name)
            file = self._filesystem.open(self._address(name), "wb")
        append = self._reporting(name)(file.write)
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
        """Store a small file, which appears whole or not at all."""
        with self._reporting(name):
            self._make_parent(name)
            self._filesystem.pipe_file(self._address(name), data)

    def put_first(self, name: str, data: bytes) -> bytes | None:
        """Like `put`, unless there is such a file. Return what the file then holds."""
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
        """Rename a file, if it is there."""
        filesystem = self._filesystem
        # The `mv` of a bucket would list it first, and copy all the same.
        rename = filesystem.cp_file if filesystem.async_impl else filesystem.mv
        with self._reporting(new_name):
            try:
                rename(self._address(old_name), self._address(new_name))
            except FileNotFoundError:
                # A copy in parts that was aborted says the same.
                if filesystem.exists(self._address(old_name)):
                    raise
        self.remove(old_name)

    def remove(self, name: str) -> None:
        """Delete a file, if it is there."""
        with self._reporting(name), contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self._address(name))

    def remove_all(self, names: Iterable[str]) -> None:
        self.for_each(self.remove, names)

    def for_each(self, work: Callable[..., None], *arguments: Iterable[str]) -> None:
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:
            run = threads.map if self._filesystem.async_impl else map
            list(run(work, *arguments))

    def remove_if_empty(self, subfolder: str) -> None:
        if self.store.is_local:  # Buckets have no folders.
            with contextlib.suppress(OSError):
                os.rmdir(Path(self.path, subfolder))

    @cached_property
    def _filesystem(self) -> Any:
        return open_filesystem(self.store)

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
                f"Could not write {self.url(name)}: {reason}. Check that its disk has room or its "
                "bucket exists, and that this user may write there."
            ) from None


class LocalFolder(Folder):
    """Adds what fsspec leaves out on a disk: files that appear whole, and outlast a power cut."""

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Append]:
        path = Path(self.path, name)
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as stack:
            on_failure.callback(self.remove, name)  # On a full disk, this frees room for a lock.
            # The loop runs one call at a time. One that ran until it was told to stop, as a portal
            # does, would be waited for without end if Ctrl-C came as it started or stopped.
            thread, loop = stack.enter_context(ThreadPoolExecutor(1)), asyncio.Runner()
            stack.callback(thread.submit, loop.close)

            def soon(call: Coroutine[Any, Any, Any]) -> Future[Any]:
                return thread.submit(loop.run, call)

            with self._reporting(name):
                path.parent.mkdir(exist_ok=True)
                file = soon(aiofiles.open(path, "wb").__aenter__()).result()
            stack.callback(lambda: soon(file.close()))  # It could only repeat a write's error.
            last = soon(file.flush())

            def append(data: bytes | memoryview) -> None:
                """Write one chunk in the background while the caller prepares the next."""
                nonlocal last
                with self._reporting(name):
                    last.result()
                last = soon(file.write(data))

            yield append
            with self._reporting(name):
                last.result()
                soon(file.flush()).result()
                # Or a power cut could leave a manifest that describes files of zeros.
                os.fsync(file.fileno())
            on_failure.pop_all()

    def put(self, name: str, data: bytes) -> None:
        with self._written_aside(name, data) as aside:
            aside.replace(Path(self.path, name))

    def put_first(self, name: str, data: bytes) -> bytes | None:
        with self._written_aside(name, data) as aside, contextlib.suppress(FileExistsError):
            try:
                os.link(aside, Path(self.path, name))
            except OSError:  # Mounted buckets and exFAT have no links.
                with Path(self.path, name).open("xb") as file:
                    file.write(data)
        return self.read(name)

    @contextlib.contextmanager
    def _written_aside(self, name: str, data: bytes) -> Iterator[Path]:
        """Write a file under another name, for the block to give it this one."""
        aside = Path(self.path, name).with_name(f".{secrets.token_hex(8)}.draft")
        with self._reporting(name):
            aside.parent.mkdir(parents=True, exist_ok=True)
            try:
                with aside.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                yield aside
            finally:
                aside.unlink(missing_ok=True)
