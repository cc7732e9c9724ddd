"""A stored file as a stream of bytes, decompressed if need be. Failures are `StorageError`."""

import bz2
import gzip
import io
import lzma
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from streamtok.errors import StorageError, StreamtokError
from streamtok.prepare.writer.folders import safe_reason
from streamtok.storage import File, open_filesystem

READ_SIZE = 1 << 20


def _zstd(stream: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("gz", "gzip", "bgz"), gzip.open),
    **dict.fromkeys(("zst", "zstd"), _zstd),
    **dict.fromkeys(("xz", "lzma"), lzma.open),
    "bz2": bz2.open,
}


@contextmanager
def opened(
    file: File, compression: str = "", advance: Callable[[float], None] = lambda amount: None
) -> Iterator[io.BufferedReader]:
    """Open a file. Read a compressed one to its end. `advance` is told of each stored byte."""
    try:
        with _open(file) as stored:
            counted = _Counted(stored, advance)
            unpacked = COMPRESSIONS[compression](counted) if compression and file.size else counted
            yield io.BufferedReader(unpacked, READ_SIZE)
            # These two take a later stream that is damaged for the file's end.
            if isinstance(unpacked, bz2.BZ2File | lzma.LZMAFile) and not counted.has_ended:
                raise EOFError("other bytes follow the compressed data. Unpack it first")
    except StreamtokError:
        raise
    except ImportError:
        raise StreamtokError(
            f'Reading {file.url} needs an extra: pip install "streamtok[tokenize]".'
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
    def __init__(self, stream: IO[bytes], advance: Callable[[float], None]) -> None:
        self._stream = stream
        self._advance = advance
        self.has_ended = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self._advance(count)
        self.has_ended = count == 0
        return count
