"""Plain, picklable descriptions of stores, files and reads, and what a backend does with them."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from streamtok.errors import StorageError, printable

DEFAULT_PATIENCE_S = 360.0
_URL = re.compile(r"(?P<protocol>[A-Za-z][A-Za-z0-9+.-]+)://(?P<path>.*)", re.DOTALL)
_CHAINED = re.compile(r"[^?]*::\w+://")


class DeniedError(StorageError):
    """The store refused access. Without the right to list, so does one asked for a missing file."""


@dataclass(frozen=True, eq=False)
class Store:
    """How to reach a filesystem. It holds no connection; a `Session` does."""

    protocol: str = "file"
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    patience_s: float = DEFAULT_PATIENCE_S

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def is_s3(self) -> bool:
        return self.protocol in ("s3", "s3a")

    def url(self, path: str) -> str:
        """Name a path for people, without the password or signature that it may carry."""
        if self.is_http:
            path = re.sub(r"^[^/?#]*@|[?#].*", "", path, flags=re.DOTALL)
        elif self.protocol == "memory":
            path = path.removeprefix("/")
        elif not self.is_local:
            path = re.sub(r"^[^/@]*:[^/]*@", "", path)
        return printable(path if self.is_local else f"{self.protocol}://{path}")


def split_url(source: str | os.PathLike[str]) -> tuple[str, str]:
    """Return the protocol and the path. Local paths become absolute.

    >>> split_url("s3://bucket/train.bin")
    ('s3', 'bucket/train.bin')
    """
    text = os.fspath(source)
    if _CHAINED.match(text):
        raise ValueError("Chained URLs (with '::') are not supported. Pass the data's own URL.")
    url = _URL.fullmatch(text)
    protocol, path = (url["protocol"].lower(), url["path"]) if url else ("file", text)
    if protocol in ("file", "local"):
        return "file", os.path.abspath(os.path.expanduser(path))
    if protocol == "memory":  # The one store with files at its root, where paths start with "/".
        return protocol, "/" + path.lstrip("/")
    return protocol, path


def is_skipped_folder(name: str) -> bool:
    """Whether listings pass over a subfolder, on every kind of store alike."""
    return name.startswith(".") or name == "lost+found"


@dataclass(frozen=True, slots=True, repr=False)
class File:
    """A file as it was when listed. Reading it after it has changed is an error."""

    store: Store
    path: str
    size: int
    version: str
    """Changes when the content does: an ETag, a generation, or an inode and a time."""
    folder: str = field(init=False, compare=False)
    name: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        # Worked out once, since every format asks for them, of up to a million files.
        path = self.path.partition("?")[0] if self.store.is_http else self.path
        folder, _, name = path.rpartition("/")
        object.__setattr__(self, "folder", sys.intern(folder))
        object.__setattr__(self, "name", name)

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def url(self) -> str:
        return self.store.url(self.path)

    def check_unchanged(self, size: int | None, version: str) -> None:
        """Raise if the file's present size or version, where the store gives them, are new."""
        if size is not None and size != self.size:
            raise self.changed(f"it had {self.size:,} bytes and now has {size:,}")
        if version and self.version and version != self.version:
            raise self.changed("it was rewritten, replaced or touched")

    def changed(self, how: str) -> StorageError:
        return changed_error(self.url, how)

    def __repr__(self) -> str:
        return f"File({self.url!r}, size={self.size})"


def changed_error(url: str, how: str) -> StorageError:
    return StorageError(
        f"{url} changed after the corpus was opened: {how}. Put the original back if this was a "
        "mistake, then open the corpus again."
    )


class Read(NamedTuple):
    """Fill `buffer` with the bytes of `file` from `offset` on, then call `decode`, if given."""

    file: File | None
    """None for data that is computed rather than stored: only `decode` runs, in a thread."""
    offset: int
    buffer: memoryview
    decode: Callable[[], object] | None = None

    @classmethod
    def computed(cls, fill: Callable[[], object]) -> "Read":
        return cls(None, 0, memoryview(b""), fill)


@dataclass
class Traffic:
    """Running totals of what was asked of storage, repeated and hedged requests included."""

    bytes_fetched: int = 0
    requests: int = 0
    retries: int = 0
    hedges: int = 0


class Backend(Protocol):
    """A live connection to one store. Every method is right or raises `StorageError`."""

    async def stat(self, path: str) -> File | None:
        """Describe the file at `path`, or return None if there is none or it is a folder."""

    async def list(self, folder: str, *, recursive: bool, prefix: str = "") -> list[File] | None:
        """List all files in `folder` whose path below it starts with `prefix`, in any order.

        A missing folder is empty. A store that never lists, such as HTTP, returns None, as does
        a non-recursive listing that the credentials do not allow.
        """

    async def fill(self, reads: Sequence[Read]) -> None:
        """Carry out non-empty reads, concurrently where that helps, and decode them."""

    async def view(self, ranges: Sequence[tuple[File, int, int]]) -> Sequence[Any]:
        """Return `(file, start, stop)` ranges as `Session.view` does."""

    async def aclose(self) -> None:
        """Release connections, promptly."""
