"""The names and the manifest of what `st.write` stores. Both are promised for good.

train_00000.bin         little-endian tokens and nothing else
train_00000.idx         a Megatron index, one sequence per document
train_00000.mask        if there are masks: a byte per token, 1 to train on it
train.streamtok.json    the manifest, written last
train.unfinished        present from the start of a write until the manifest is there
"""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from streamtok.errors import DataError
from streamtok.limits import MAX_SHARDS, MAX_TOKENS

VERSION = 1
DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
MANIFEST_SUFFIX = ".streamtok.json"
UNFINISHED_SUFFIX = ".unfinished"
SHARD_FILE = re.compile(r"(?P<name>.+)_(?P<number>[0-9]{5,})\.(?P<kind>bin|idx|mask)")
INDEX_HEADER_BYTES = 34
MAX_SEQUENCE_TOKENS = (1 << 31) - 1
"""An index stores lengths as int32."""


def shard_file(name: str, number: int, kind: str) -> str:
    """
    >>> shard_file("train", 7, "bin")
    'train_00007.bin'
    """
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


@dataclass(frozen=True, kw_only=True)
class Manifest:
    name: str
    dtype: str
    eos_id: int | None = None
    bos_id: int | None = None
    tokenizer: dict[str, Any] | None = None
    """The `name`, `vocab_size` and `sha256` of the tokenizer, if we ran it."""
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

    def encode(self, **extra: Any) -> bytes:
        fields = {"format": "streamtok", "version": VERSION, **asdict(self), **extra}
        return json.dumps(fields | {"sha256": _digest(fields)}, indent=1).encode() + b"\n"

    @classmethod
    def decode(cls, url: str, data: bytes) -> tuple[Self, dict[str, Any]]:
        """Return the manifest, and all its fields. Those that this version lacks are ignored."""
        try:
            fields = json.loads(data)
            _require(fields["format"] == "streamtok" and _is_count(fields["version"], 1))
            if fields["version"] > VERSION:
                raise DataError(
                    f"{url} has manifest version {fields['version']}, and this streamtok reads up "
                    f"to version {VERSION}. Upgrade streamtok."
                )
            _require(fields.pop("sha256") == _digest(fields))
            manifest = cls(
                **{key: fields[key] for key in ("name", "dtype", "eos_id", "bos_id", "tokenizer")},
                shards=tuple(
                    ShardRecord(shard["num_tokens"], shard["num_documents"], shard["files"])
                    for shard in fields["shards"]
                ),
            )
            manifest._check()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise DataError(
                f"{url} is damaged or was edited: it is not a manifest that matches its own "
                "checksum. Copy it again, or write the corpus again."
            ) from None
        return manifest, fields

    def _check(self) -> None:
        _require(self.dtype in DTYPES and len(self.shards) <= MAX_SHARDS)
        _require(all(id is None or _is_count(id, 0, 1 << 63) for id in (self.eos_id, self.bos_id)))
        _require(self.tokenizer is None or _is_count(self.tokenizer["vocab_size"], 1))
        for number, shard in enumerate(self.shards):
            _require(_is_count(shard.num_tokens, 1))
            _require(shard.num_documents is None or _is_count(shard.num_documents, 1))
            sequences = shard.num_documents or -(-shard.num_tokens // MAX_SEQUENCE_TOKENS)
            sizes = {
                "bin": shard.num_tokens * np.dtype(self.dtype).itemsize,
                "idx": INDEX_HEADER_BYTES + 20 * sequences + 8,
            }
            if shard_file(self.name, number, "mask") in shard.files:
                sizes["mask"] = shard.num_tokens
            expected = {shard_file(self.name, number, kind): size for kind, size in sizes.items()}
            _require(expected == {name: file["bytes"] for name, file in shard.files.items()})
            _require(all(re.fullmatch("[0-9a-f]{64}", f["sha256"]) for f in shard.files.values()))


def _digest(fields: dict[str, Any]) -> str:
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _is_count(value: object, low: int, high: int = MAX_TOKENS) -> bool:
    return type(value) is int and low <= value <= high


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
