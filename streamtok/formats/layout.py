"""The names, manifest and kept fields of what `st.write` stores. All are promised for good.

train_00000.bin         little-endian tokens and nothing else
train_00000.idx         a Megatron index, one sequence per document
train_00000.mask        if there are masks: a byte per token, 1 to train on it
train_00000.columns     if fields were kept: a JSON array on a line for each
train_00000.crc         a checksum for each 4 KiB of those files, in that order
train.streamtok.json    the manifest
train.unfinished        present from the start of a first write until the manifest is there
train.swapping          present while new files are being put in place

Version 1 had no `.crc`, columns, pairs or companions.
"""

import datetime
import decimal
import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import numpy as np

from streamtok.errors import DataError

VERSION = 2
DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
MANIFEST_SUFFIX = ".streamtok.json"
UNFINISHED_SUFFIX = ".unfinished"
SWAPPING_SUFFIX = ".swapping"
SHARD_KINDS = ("bin", "idx", "mask", "columns", "crc")
SHARD_FILE = re.compile(rf"(?P<name>.+)_(?P<number>[0-9]{{5,}})\.(?P<kind>{'|'.join(SHARD_KINDS)})")
SPAN_BYTES = 4096
INDEX_HEADER_BYTES = 34
MAX_SEQUENCE_TOKENS = (1 << 31) - 1
"""An index stores lengths as int32."""
_KINDS = {bool: "bool", int: "int", float: "float", type(None): "null", str: "text"}


class NewerManifestError(DataError):
    pass


def count_spans(num_bytes: int) -> int:
    return -(-num_bytes // SPAN_BYTES)


def checksum_key(sha256: str) -> int:
    """Return what the checksums of a file's spans are XORed with."""
    return int(sha256[:8], 16)


def shard_file(name: str, number: int, kind: str) -> str:
    return f"{name}_{number:05}.{kind}"


def is_shard_file(file_name: str, name: str) -> bool:
    parts = SHARD_FILE.fullmatch(file_name)
    return parts is not None and parts["name"] == name


@dataclass(frozen=True)
class ShardRecord:
    num_tokens: int
    num_documents: int | None
    files: dict[str, dict[str, Any]]
    """The `bytes` and `sha256` of each of the shard's files, by name."""
    num_trained: int | None = None
    """How many tokens its mask marks, if it has one."""
    columns: list[dict[str, Any]] = field(default_factory=list)
    """The `name`, `bytes` and `kinds` of value of each line in its file of columns."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = VERSION
    name: str
    dtype: str
    eos_id: int | None = None
    bos_id: int | None = None
    tokenizer: dict[str, Any] | None = None
    """The `name`, `vocab_size` and `sha256` of the tokenizer, if we ran it. Conversations add their
    `chat_template`, and pairs add `distinct_sides` if rows leave out those with equal sides."""
    pairs: bool = False
    """Whether documents 2i and 2i + 1 are the chosen and the rejected side of a pair."""
    companions: dict[str, str] = field(default_factory=dict)
    """The `checksum` of each other split that was written along with this one, by name."""
    shards: tuple[ShardRecord, ...] = ()

    @property
    def num_tokens(self) -> int:
        return sum(shard.num_tokens for shard in self.shards)

    @property
    def num_documents(self) -> int | None:
        return sum(shard.num_documents or 0 for shard in self.shards) or None

    @property
    def files(self) -> dict[str, dict[str, Any]]:
        return {name: file for shard in self.shards for name, file in shard.files.items()}

    @property
    def file_name(self) -> str:
        return self.name + MANIFEST_SUFFIX

    @property
    def checksum(self) -> str:
        return _digest({"format": "streamtok", **asdict(self)})

    def encode(self) -> bytes:
        stored = {"format": "streamtok", **asdict(self), "sha256": self.checksum}
        return json.dumps(stored, indent=1).encode() + b"\n"

    @classmethod
    def decode(cls, url: str, data: bytes) -> Self:
        """Read a manifest. Fields that this version lacks are ignored."""
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            stored = json.loads(data)
            if stored["version"] > VERSION:
                raise NewerManifestError(
                    f"{url} has manifest version {stored['version']}. Upgrade streamtok to read it."
                )
            if stored.pop("sha256") == _digest(stored):
                shards = tuple(ShardRecord(**_known(ShardRecord, s)) for s in stored["shards"])
                manifest = cls(**_known(cls, stored | {"shards": shards}))
                if manifest._is_sound():
                    return manifest
        raise DataError(
            f"{url} is damaged or was edited: it is not a manifest that matches its own checksum. "
            "Copy it again, or write the corpus again."
        )

    def _is_sound(self) -> bool:
        """Anyone can work out the checksum, so the names and counts must still fit the files."""
        for number, shard in enumerate(self.shards):
            sizes = {name: file["bytes"] for name, file in shard.files.items()}
            counts = shard.num_tokens, shard.num_documents or 0, shard.num_trained or 0
            is_counted = all(type(count) is int and count >= 0 for count in counts)
            if not is_counted or sizes != self._expected_sizes(number, shard):
                return False
        is_inside = not any("/" in name for name in (self.name, *self.companions))
        return is_inside and self.dtype in DTYPES

    def _expected_sizes(self, number: int, shard: ShardRecord) -> dict[str, int]:
        sequences = shard.num_documents or -(-shard.num_tokens // MAX_SEQUENCE_TOKENS)
        sizes = {
            "bin": shard.num_tokens * np.dtype(self.dtype).itemsize,
            "idx": INDEX_HEADER_BYTES + 20 * sequences + 8,
        }
        if shard_file(self.name, number, "mask") in shard.files:
            sizes["mask"] = shard.num_tokens
        if shard.columns:
            sizes["columns"] = sum(column["bytes"] for column in shard.columns)
        if self.version > 1:
            sizes["crc"] = 4 * sum(map(count_spans, sizes.values()))
        return {shard_file(self.name, number, kind): size for kind, size in sizes.items()}


def shared_record(records: Iterable[dict[str, Any] | None]) -> dict[str, Any] | None:
    """Return what manifests' records of one tokenizer agree on, or None if there are others.

    >>> shared_record([{"name": "a", "chat_template": "b"}, {"name": "a"}])
    {'name': 'a'}
    """
    first, *others = [record or {} for record in records] or [{}]
    keys = {*first}.union(*others)
    differing = {key for key in keys if any(other.get(key) != first.get(key) for other in others)}
    if not first or differing - {"chat_template", "distinct_sides"}:
        return None
    return {key: value for key, value in first.items() if key not in differing}


def _known(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    names = {known.name for known in fields(kind)}
    return {name: value for name, value in stored.items() if name in names}


def _digest(stored: dict[str, Any]) -> str:
    canonical = json.dumps(stored, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def encode_values(values: Iterable[Any]) -> tuple[bytes, set[str]]:
    """Return some values as JSON with commas between them, and the kinds that they are of.

    >>> encode_values(np.array([1, 2]))
    (b'1,2', {'int'})
    """
    plain = _plain(values) if hasattr(values, "tolist") else [*values]
    if not set(map(type, plain)) <= _KINDS.keys():
        plain = json.loads(json.dumps(plain, default=_plain))
    kinds = {_KINDS.get(kind, "other") for kind in set(map(type, plain))}
    whole = [value for value in plain if type(value) is int] or [0]
    widest = max(~min(whole), max(whole))
    if widest >= 1 << 63:
        kinds.add("other")
    if widest > 1 << 53:  # A float would round it.
        kinds.add("long")
    return json.dumps(plain, separators=(",", ":"))[1:-1].encode(), kinds


def dtype_of(kinds: Set[str]) -> np.dtype[Any]:
    """Return the type that holds such values exactly. Among numbers, a missing one is NaN.

    The manifest has each line's kinds, so a column has one type however it was cut into shards.
    """
    if kinds == {"bool"}:
        return np.dtype(bool)
    if kinds <= {"int", "long"}:
        return np.dtype(np.int64)
    is_numeric = kinds <= {"int", "float", "null"} and kinds != {"null"}
    return np.dtype(np.float64 if is_numeric else object)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "M":
        value = value.astype("datetime64[us]")  # Nanoseconds would become a number.
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):  # What pandas has for None.
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):  # Warehouses export ids as such, with no places.
        return int(value) if value.is_finite() and value.same_quantum(1) else float(value)
    if isinstance(value, uuid.UUID):
        return str(value)
    raise TypeError(f"it holds {type(value).__name__} values")
