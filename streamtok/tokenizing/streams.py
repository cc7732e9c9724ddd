"""A stored file as a stream of bytes, decompressed if need be. Failures are `StorageError`."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from streamtok.errors import DataError, StorageError, StreamtokError
from streamtok.storage import File, open_filesystem
from streamtok.writer.folders import safe_reason

READ_SIZE = 1 << 20
_STORED_STEP = 1 << 16


def _zstd(stream: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})


def _by_arrow(codec: str) -> Callable[[IO[bytes]], Any]:
    def decompressed(stream: IO[bytes]) -> Any:
        import pyarrow

        return pyarrow.CompressedInputStream(stream, codec)

    return decompressed


def _zip(stream: IO[bytes]) -> Any:
    archive = zipfile.ZipFile(stream)
    names = [name for name in archive.namelist() if not name.endswith("/")]
    if len(names := [name for name in names if not name.startswith("__MACOSX/")]) != 1:
        raise DataError(f"{stream.name} holds {len(names):,} files, not one. Unpack it first.")
    return archive.open(names[0])


class _Joined(io.RawIOBase):
    """Streams back to back. `bz2.open` and `lzma.open` take a damaged one for the file's end."""

    def __init__(self, new_decompressor: Callable[[], Any], stream: IO[bytes]) -> None:
        self._new_decompressor, self._stream = new_decompressor, stream
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            stored = b""
            if self._decompressor.eof:
                stored = self._decompressor.unused_data.lstrip(b"\0")  # Zeros are padding.
                while not stored and (more := self._stream.read(_STORED_STEP)):
                    stored = more.lstrip(b"\0")
                if not stored:
                    return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (stored := self._stream.read(_STORED_STEP)):
                raise EOFError("it ends in the middle of a stream")
            if data := self._decompressor.decompress(stored, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("gz", "gzip", "bgz"), gzip.open),
    **dict.fromkeys(("zst", "zstd"), _zstd),
    **dict.fromkeys(("xz", "lzma"), partial(_Joined, lzma.LZMADecompressor)),
    "bz2": partial(_Joined, bz2.BZ2Decompressor),
    "lz4": _by_arrow("lz4"),
    "br": _by_arrow("brotli"),
    "zip": _zip,
}


@contextmanager
def opened(
    file: File, compression: str = "", advance: Callable[[float], None] = lambda amount: None
) -> Iterator[io.BufferedReader]:
    """Open a file. `advance` is told of each stored byte read."""
    try:
        with _open(file) as stored:
            stream: Any = io.BufferedReader(_Counted(stored, file.url, advance), READ_SIZE)
            if compression and file.size:
                stream = io.BufferedReader(COMPRESSIONS[compression](stream), READ_SIZE)
            yield stream
    except StreamtokError:
        raise
    except ImportError:
        raise StreamtokError(
            f'Reading {file.url} needs an extra: pip install "streamtok[tokenize]".'
        ) from None
    except UnicodeError as error:
        raise DataError(
            f"{file.url} is in another encoding ({error}). Name it with encoding=."
        ) from None
    except Exception as error:  # Each decompressor and store has exceptions of its own.
        raise StorageError(
            f"Could not read {file.url}: {safe_reason(error, file.store)}. Check that it is whole, "
            "and is what its name says."
        ) from None


def _open(file: File) -> IO[bytes]:
    if file.store.is_local:
        return open(file.path, "rb", buffering=0)
    return open_filesystem(file.store).open(file.address, "rb")


class _Counted(io.RawIOBase):
    def __init__(self, stream: IO[bytes], name: str, advance: Callable[[float], None]) -> None:
        self._stream = stream
        self._advance = advance
        self.name = name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self._advance(count)
        return count
