"""Plain, picklable descriptions of stores, files and reads, and what a backend does with them."""

import glob
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from streamtok.errors import StorageError, name_some, printable
from streamtok.storage.secrets import kept_options, kept_path, place_and_query

DEFAULT_PATIENCE_S = 360.0
URL_LOGIN, URL_QUERY = "a URL's password", "a URL's query"
_URL = re.compile(r"(?P<protocol>[A-Za-z][A-Za-z0-9+.-]+)://(?P<path>.*)", re.DOTALL)
_SPOILT_URL = re.compile(r"\w://|(^|:/)[^/]*:[^/]*@|\?[\w.%-]+=")
_UNCLEAR_URL = re.compile(
    r"""(?isx)
    [^/]+://[^/?#]*:[^/?#]*[/?#].*@  # In me:123/abc@host, a password or a port and a path?
    | s3a?://[^/]*:  # Keys, a port or an ARN in place of a bucket.
    | [^?]*::\w+://  # A chain.
    """
)


class DeniedError(StorageError):
    """The store refused access. Without the right to list, so does one asked for a missing file."""


@dataclass(frozen=True)
class Keep:
    """Where to keep what is fetched from a store, and how much of it."""

    cache_dir: Path
    most_bytes: int
    since: float = field(default_factory=time.time, compare=False)
    """When the corpus was opened. What has not been used since may be removed to make room."""


class _Uncopied:
    """Its own copy: one made the usual way would lose its secrets, as a pickle does."""

    __slots__ = ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Store(_Uncopied):
    """How to reach a filesystem. It holds no connection; a `Session` does."""

    protocol: str = "file"
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    patience_s: float = DEFAULT_PATIENCE_S
    keep: Keep | None = None
    left_out: set[str] = field(default_factory=set)
    """The names of the options that were lost when this store or its files were pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle may end up in a checkpoint, which people share.
        names: list[str] = []
        options = kept_options(self.options, names)
        return Store, (self.protocol, options, self.patience_s, self.keep, {*self.left_out, *names})

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def is_s3(self) -> bool:
        return self.protocol in ("s3", "s3a")

    def with_note(self, error: StorageError) -> StorageError:
        """Add the likely cause to a failure, if this store has lost its secrets."""
        if not self.left_out:
            return error
        return type(error)(
            f"{error} This corpus came from a pickle, which leaves out secrets "
            f"({name_some(sorted(self.left_out))}). Put credentials in the environment, or call "
            "open_corpus again with them and load the old pipeline's state_dict() into a new one."
        )

    def changed(self, path: str, how: str) -> StorageError:
        return StorageError(
            f"{self.url(path)} changed after the corpus was opened: {how}. Put the original back "
            "if this was a mistake, then open the corpus again."
        )

    def url(self, path: str) -> str:
        """Name a path for people, without the password or signature that it may carry."""
        if self.is_local:
            return printable(path)
        path = path.removeprefix("/") if self.protocol == "memory" else path
        return printable(f"{self.protocol}://{place_and_query(path, is_http=self.is_http)[0]}")


def split_url(source: str | os.PathLike[str]) -> tuple[str, str]:
    """Return the protocol and the path. Local paths become absolute.

    >>> split_url("s3://bucket/train.bin")
    ('s3', 'bucket/train.bin')
    """
    text = os.fspath(source)
    stripped = text.lstrip("\ufeff").lstrip().rstrip("\r\n")  # As a line of a file leaves it.
    url = _URL.fullmatch(stripped)
    if _UNCLEAR_URL.match(stripped) if url else _SPOILT_URL.search(text) and not _is_on_disk(text):
        raise ValueError(
            "A source looks like a URL, but is not a plain one. Pass a str that starts with "
            "s3://bucket/, https://host/ or the like, with no quotes and no chain ('::'). Put keys "
            "and endpoints in storage_options, and name an S3 access point by its alias. In a "
            "password, write / as %2F, ? as %3F and # as %23, and after it or a port, @ as %40. "
            "The URL is not shown here, since it may hold a secret."
        )
    protocol, path = (url["protocol"].lower(), url["path"]) if url else ("file", text)
    if protocol in ("file", "local"):
        return "file", os.path.abspath(os.path.expanduser(path))
    if protocol == "memory":  # The one store with files at its root, where paths start with "/".
        return protocol, "/" + path.lstrip("/")
    return protocol, path.strip() if protocol in ("http", "https") else path


def _is_on_disk(text: str) -> bool:
    path = os.path.expanduser(text)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def is_skipped_folder(name: str) -> bool:
    """Whether listings pass over a subfolder, on every kind of store alike."""
    return name.startswith(".") or name == "lost+found"


@dataclass(frozen=True, slots=True, repr=False)
class File(_Uncopied):
    """A file as it was when listed. Reading it after it has changed is an error."""

    store: Store
    path: str
    size: int
    version: str
    """Changes when the content does: an ETag, a generation, or an inode and a time."""
    pinned_path: str = field(default="", compare=False)
    """A path that will always name this version, where the store has one: at a Hub's commit."""
    kept_version: str | None = None
    """What `kept_as` put in place of `version`, for the local copy."""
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

    def __reduce__(self) -> tuple[Any, ...]:
        store = self.store
        path = self.path if store.is_local else kept_path(self.path, is_http=store.is_http)
        fields = store, path, self.size, self.version, self.pinned_path
        if path == self.path:
            return File, fields
        lost = URL_QUERY if path.count("?") < self.path.count("?") else URL_LOGIN
        return _file_without, (lost, *fields)

    @property
    def url(self) -> str:
        return self.store.url(self.path)

    @property
    def address(self) -> str:
        """What to give to `open_filesystem`'s result. Unlike `url`, it may hold secrets."""
        return f"{self.store.protocol}://{self.pinned_path or self.path}"

    def check_unchanged(self, size: int | None, version: str) -> None:
        """Raise if the file's present size or version, where the store gives them, are new."""
        if size is not None and size != self.size:
            raise self.changed(f"it had {self.size:,} bytes and now has {size:,}")
        if version and self.version and version != self.version:
            raise self.changed("it was rewritten, replaced or touched")

    def changed(self, how: str) -> StorageError:
        return self.store.changed(self.path, how)

    def __repr__(self) -> str:
        return f"File({self.url!r}, size={self.size})"


def _file_without(lost: str, store: Store, *rest: Any) -> File:
    store.left_out.add(lost)
    return File(store, *rest)


# Only what `multiprocessing` sends to another process of the same job keeps its secrets.
ForkingPickler.register(Store, lambda store: (Store, tuple(vars(store).values())))
ForkingPickler.register(
    File, lambda file: (File, (file.store, file.path, file.size, file.version, file.pinned_path))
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


class Range(NamedTuple):
    file: File
    start: int
    stop: int
    into: memoryview | None = None
    """Where the bytes are wanted. A backend that can put them there returns this very object."""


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

    async def fetch(self, ranges: Sequence[Range]) -> Sequence[Any]:
        """Return the bytes of each range: a buffer or, from a local disk, perhaps a map."""

    async def aclose(self) -> None:
        """Release connections, promptly."""
