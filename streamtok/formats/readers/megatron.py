"""Megatron, GPT-NeoX and fairseq: raw tokens in `PREFIX.bin`, described by `PREFIX.idx`.

Opening reads only the index's header and its two ends. The rest is read, and checked, when
documents are asked for.
"""

import struct
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.formats.base import (
    Claim,
    Probe,
    check_rising,
    check_size,
    contiguous,
    damaged,
    for_each,
    read_array,
)
from streamtok.formats.shard import ContiguousShard, StoredArray, StoredLabels
from streamtok.storage import File, Read, Session

MAGIC = b"MMIDIDX\0\0"
LEGACY_MAGIC = b"TNTIDX\0\0"
DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_LABELS = "_label_document.bin"
_MODES_AT_ONCE = 1 << 24


async def claim(files: list[File], probe: Probe) -> Claim:
    claimed: Claim = {}
    chosen = set(files)

    async def take(file: File) -> None:
        stem = file.name[:-4]
        tokens = file if file.name.endswith(".bin") else await probe.beside(file, f"{stem}.bin")
        index = file if file.name.endswith(".idx") else await probe.beside(file, f"{stem}.idx")
        if tokens is None or index is None or (file is index and tokens in chosen):
            return
        claimed[index] = []
        head, tokens_head = await for_each(probe.head, [index, tokens])
        if not any(magic.startswith(head[: len(magic)]) for magic in (MAGIC, LEGACY_MAGIC)):
            if file is tokens and probe.options.document_index is False:
                return
            raise DataError(
                f"{index.url} does not start as a Megatron index does. If it is damaged, copy it "
                f"again. If it is another tool's, open {tokens.url} with document_index=False and "
                "its dtype."
            )
        if await _is_label_file(tokens, chosen, probe):
            claimed[file] = []
            return
        shard = await _open(tokens, index, head, tokens_head, probe)
        if tokens.name.endswith(_LABELS) and shard.dtype.kind == "i":
            raise DataError(
                f"{tokens.url} holds labels, not tokens, and is not named after any file of "
                "tokens beside it. NAME_label_document goes with NAME_document or "
                "NAME_text_document: copy that here, or rename one of them."
            )
        claimed[file] = [await _with_labels(shard, probe)]

    await for_each(take, [file for file in files if file.name.endswith((".bin", ".idx"))])
    return claimed


async def _open(
    tokens: File, index: File, head: bytes, tokens_head: bytes, probe: Probe
) -> ContiguousShard:
    """Open a `.bin` and an `.idx` that starts with `head`, having checked that they agree."""
    if head.startswith(MAGIC) and len(head) >= 26:
        stored, layout = await _parse(tokens, index, head, probe.session)
    elif head.startswith(LEGACY_MAGIC) and len(head) >= 48:
        stored, layout = _parse_legacy(tokens, index, head)
    else:
        raise damaged(index, "it does not start with a whole Megatron header")
    documents = await _checked(layout, tokens, probe.session)
    return contiguous("megatron", stored, layout.num_tokens, tokens_head, documents=documents)


@dataclass(frozen=True, slots=True)
class MegatronIndex:
    """Where the arrays of an index lie. Documents are runs of sequences."""

    file: File
    num_tokens: int
    num_sequences: int
    num_documents: int
    token_bytes: int
    starts_at: int
    lengths_at: int | None
    """None in a legacy index, whose starts are in tokens and go on to the end of the last."""
    documents_at: int | None
    """None where every sequence is a document."""

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        if self.documents_at is None:
            return (await self.edges(session, first, stop))[1:]
        at = self.documents_at + 8 * first
        sequences = await read_array(session, self.file, "<i8", at, stop - first + 1)
        check_rising(self.file, sequences, 0, self.num_sequences)
        edges = await self.edges(session, int(sequences[0]), int(sequences[-1]))
        return edges[sequences[1:] - sequences[0]]

    async def edges(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        """Return the token at which each sequence from `first` to `stop`, inclusive, starts."""
        is_last = self.lengths_at is not None and stop == self.num_sequences
        count = stop - first + 1 - is_last
        edges = await read_array(session, self.file, "<i8", self.starts_at + 8 * first, count)
        if self.lengths_at is not None:
            at = self.lengths_at + 4 * first
            lengths = await read_array(session, self.file, "<i4", at, stop - first)
            if is_last:
                edges = np.append(edges, self.num_tokens * self.token_bytes)
            if (np.diff(edges) != lengths * self.token_bytes).any():
                raise damaged(self.file, "its sequences' starts and lengths disagree")
            edges //= self.token_bytes
        check_rising(self.file, edges, 0, self.num_tokens)
        return edges


def token_dtype(file: File, code: int) -> np.dtype[Any]:
    if code not in DTYPES:
        kind = "floating-point numbers" if code in (6, 7) else "an unknown type"
        raise DataError(
            f"{file.url} has dtype code {code}, which means {kind}, not token ids. Check that it "
            "is a token dataset and is undamaged."
        )
    return np.dtype(DTYPES[code])


def _check_version(index: File, version: int) -> None:
    if version != 1:
        raise DataError(
            f"{index.url} is an index of version {version}, and only Megatron's version 1 is "
            "known (Fast-LLM writes 2 and 3). To read just the tokens, move the index away and "
            "pass their dtype."
        )


async def _parse(
    tokens: File, index: File, head: bytes, session: Session
) -> tuple[StoredArray, MegatronIndex]:
    version, code, count, entries = struct.unpack_from("<QBQQ", head.ljust(34, b"\0"), 9)
    _check_version(index, version)
    dtype = token_dtype(index, code)
    is_fairseq = index.size == 26 + 12 * count
    lengths_at = 26 if is_fairseq else 34
    if not is_fairseq:
        size = 34 + 12 * count + 8 * entries
        if index.size != size + count:
            check_size(index, size, "its header")
        for at in range(size, index.size, _MODES_AT_ONCE):
            modes = await session.read(index, at, min(index.size, at + _MODES_AT_ONCE))
            if np.frombuffer(modes, np.uint8).any():
                raise DataError(
                    f"{index.url} describes multimodal data, in which some sequences are images "
                    "and not tokens. Preprocess the text alone."
                )
    return StoredArray(tokens, dtype), MegatronIndex(
        file=index,
        num_tokens=tokens.size // dtype.itemsize,
        num_sequences=count,
        num_documents=entries - 1,
        token_bytes=dtype.itemsize,
        starts_at=lengths_at + 4 * count,
        lengths_at=lengths_at,
        documents_at=None if is_fairseq or entries == 0 else 34 + 12 * count,
    )


def _parse_legacy(tokens: File, index: File, head: bytes) -> tuple[StoredArray, MegatronIndex]:
    version, code, width, count, sizes, entries = struct.unpack_from("<6Q", head.ljust(56), 8)
    _check_version(index, version)
    dtype = token_dtype(index, code)
    if width != dtype.itemsize:
        raise damaged(index, f"it gives {width} bytes as the size of {dtype.name}")
    array_bytes = 8 * (2 * (count + 1) + sizes)
    is_fairseq = index.size == 48 + array_bytes
    if not is_fairseq:
        check_size(index, 56 + array_bytes + 8 * entries, "its header")
    # fairseq's first array, which starts with 0, lies where Megatron counts its documents.
    elif entries != 0:
        raise damaged(index, "its document index is missing")
    return (_PlusOne if is_fairseq else StoredArray)(tokens, dtype), MegatronIndex(
        file=index,
        num_tokens=tokens.size // width,
        num_sequences=count,
        num_documents=entries - 1,
        token_bytes=width,
        starts_at=(48 if is_fairseq else 56) + 8 * (count + 1),
        lengths_at=None,
        documents_at=56 + array_bytes if entries else None,
    )


async def _checked(index: MegatronIndex, tokens: File, session: Session) -> MegatronIndex:
    """Check an index's ends against the tokens, and settle what its documents are."""
    count, width = index.num_sequences, index.token_bytes
    wanted: dict[str, tuple[int, int]] = {}
    if index.lengths_at is None:
        wanted |= {"start": (index.starts_at, 8), "end": (index.starts_at + 8 * count, 8)}
    elif count:
        wanted |= {"start": (index.starts_at, 8), "last": (index.starts_at + 8 * (count - 1), 8)}
        wanted["end"] = (index.lengths_at + 4 * (count - 1), 4)
    if index.documents_at is not None:
        wanted["first document"] = (index.documents_at, 8)
        wanted["last document"] = (index.documents_at + 8 * index.num_documents, 8)
    values = await session.read_many([(index.file, at, at + n) for at, n in wanted.values()])
    found = {key: int.from_bytes(v, "little") for key, v in zip(wanted, values, strict=True)}
    check_size(tokens, found.get("last", 0) + found.get("end", 0) * width, index.file.url)
    if found.get("start") or found.get("first document") or tokens.size % width:
        raise damaged(index.file, "it does not start at the first token")
    if found.get("last document", 0) > count:
        raise damaged(index.file, "its documents hold more sequences than there are")
    # Some tools merge datasets without merging their document indexes.
    if found.get("last document") != count:
        return replace(index, num_documents=count, documents_at=None)
    return index


class _PlusOne(StoredArray):
    """fairseq's legacy format stores each id plus one."""

    def read_into(self, start: int, out: NDArray[Any]) -> Read:
        stored = np.empty(len(out), self.dtype)
        read = super().read_into(start, stored)
        return read._replace(decode=lambda: np.subtract(stored, 1, out=out, casting="unsafe"))


async def _is_label_file(file: File, chosen: set[File], probe: Probe) -> bool:
    if not file.name.endswith(_LABELS):
        return False
    for infix in ("", "_text"):
        name = f"{file.name.removesuffix(_LABELS)}{infix}_document"
        if (tokens := await probe.beside(file, f"{name}.bin")) is not None:
            if tokens not in chosen and await probe.beside(file, f"{name}.idx") not in chosen:
                raise DataError(f"{file.url} holds labels, not tokens. Pass {tokens.url} instead.")
            return True
    return False


async def _with_labels(shard: ContiguousShard, probe: Probe) -> ContiguousShard:
    tokens = shard.tokens.file
    if probe.options.mask is False or not tokens.name.endswith("_document.bin"):
        return shard
    stem = tokens.name.removesuffix("_document.bin")
    for name in dict.fromkeys([stem + _LABELS, stem.removesuffix("_text") + _LABELS]):
        if (file := await probe.beside(tokens, name)) is None:
            continue
        if (index := await probe.beside(tokens, f"{name[:-4]}.idx")) is None:
            raise damaged(file, "its .idx is missing")
        labels = await _open(file, index, await probe.head(index), b"", probe)
        if labels.num_tokens != shard.num_tokens or labels.dtype.kind != "i":
            raise DataError(
                f"{file.url} should hold a signed label for each of the {shard.num_tokens:,} "
                f"tokens of {shard.url}, but has {labels.num_tokens:,} of {labels.dtype}. Pass "
                "mask=False to train on every token."
            )
        return replace(shard, mask=StoredLabels(file, labels.tokens.dtype))
    return shard
