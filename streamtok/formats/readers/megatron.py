"""Megatron, GPT-NeoX and fairseq: raw tokens in `PREFIX.bin`, described by `PREFIX.idx`.

Opening reads only the index's header and its two ends. The rest is read, and checked, when
documents are asked for.
"""

import struct
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import for_each
from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe, check_size, contiguous, damaged
from streamtok.formats.shard import AtLeast, Shard, StoredArray
from streamtok.formats.support.indexes import check_rising, read_array
from streamtok.storage import File, Session

DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_MAGIC = b"MMIDIDX\0\0"
_LEGACY_MAGIC = b"TNTIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_LABELS = "_label_document.bin"


async def claim(files: list[File], probe: Probe) -> Claim:
    claimed: Claim = {}
    chosen = set(files)
    shards: dict[File, tuple[File, Shard]] = {}
    label_files: set[File] = set()

    async def take(file: File) -> None:
        stem = file.name[:-4]
        tokens = file if file.name.endswith(".bin") else await probe.beside(file, f"{stem}.bin")
        index = file if file.name.endswith(".idx") else await probe.beside(file, f"{stem}.idx")
        if tokens is None or index is None or (file is index and tokens in chosen):
            return
        claimed[index] = []
        head, tokens_head = await for_each(probe.head, [index, tokens])
        if not head.startswith((_MAGIC, _LEGACY_MAGIC)):
            if file is tokens and probe.options.document_index is False:
                return
            raise DataError(
                f"{index.url} does not start as a Megatron index does. If it is damaged, copy it "
                f"again. If it is another tool's, open {tokens.url} with document_index=False and "
                "its dtype."
            )
        stored, documents = await _open(tokens, index, head, probe.session)
        shard = contiguous(
            "megatron", stored, documents.num_tokens, tokens_head, documents=documents
        )
        if labels := await _labels_of(tokens, probe):
            label_files.add(labels)
            if probe.options.mask is not False:
                shard = replace(shard, mask=await _open_labels(labels, shard, probe))
        shards[file] = tokens, shard

    await for_each(take, [file for file in files if file.name.endswith((".bin", ".idx"))])
    for file, (tokens, shard) in shards.items():
        claimed[file] = [] if tokens in label_files else [shard]
        if claimed[file] and tokens.name.endswith(_LABELS) and shard.dtype.kind == "i":
            raise DataError(
                f"{shard.url} holds labels, not tokens. Pass the NAME_document or "
                "NAME_text_document that it goes with, beside which NAME_label_document is found."
            )
    return claimed


@dataclass(frozen=True, slots=True)
class MegatronIndex:
    """The sequences' lengths, then their starts, then each document's first sequence."""

    file: File
    num_sequences: int
    num_documents: int
    num_tokens: int
    token_bytes: int
    lengths_at: int = _HEADER.size
    documents_at: int | None = None
    """None where every sequence is a document."""

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        if self.documents_at is None:
            return (await self._edges(session, first, stop))[1:]
        at = self.documents_at + 8 * first
        sequences = await read_array(session, self.file, "<i8", at, stop - first + 1)
        check_rising(self.file, sequences, 0, self.num_sequences)
        edges = await self._edges(session, int(sequences[0]), int(sequences[-1]))
        return edges[sequences[1:] - sequences[0]]

    async def _edges(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        """Return the token at which each sequence from `first` to `stop`, inclusive, starts."""
        is_last = stop == self.num_sequences
        at = self.lengths_at + 4 * self.num_sequences + 8 * first
        edges = await read_array(session, self.file, "<i8", at, stop - first + 1 - is_last)
        at = self.lengths_at + 4 * first
        lengths = await read_array(session, self.file, "<i4", at, stop - first)
        if is_last:
            edges = np.append(edges, self.num_tokens * self.token_bytes)
        if (np.diff(edges) != lengths * self.token_bytes).any():
            raise damaged(self.file, "its sequences' starts and lengths disagree")
        edges //= self.token_bytes
        check_rising(self.file, edges, 0, self.num_tokens)
        return edges


async def _open(
    tokens: File, index: File, head: bytes, session: Session
) -> tuple[StoredArray, MegatronIndex]:
    """Open a `.bin` and an `.idx` that starts with `head`, having checked that they agree."""
    magic, version, code, count, entries = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    lengths_at = _HEADER.size
    if index.size == 26 + 12 * count:  # fairseq has no documents, nor their count.
        lengths_at, entries = 26, 0
    starts_at, documents_at = lengths_at + 4 * count, lengths_at + 12 * count
    is_known = magic == _MAGIC and version == 1 and code in DTYPES
    if not is_known or index.size != documents_at + 8 * entries:
        raise DataError(
            f"{index.url} is damaged, or of a kind that is not read: `lazy` or `cached`, "
            "multimodal, floating-point or Fast-LLM's. Copy it again, or load it with the tool "
            "that wrote it and pass its tokens to st.write."
        )
    wanted: dict[str, tuple[int, int]] = {}
    if count:
        wanted |= {"start": (starts_at, 8), "last": (documents_at - 8, 8)}
        wanted["last length"] = (starts_at - 4, 4)
    if entries:
        wanted |= {"first document": (documents_at, 8), "last document": (index.size - 8, 8)}
    values = await session.read_many([(index, at, at + n) for at, n in wanted.values()])
    found = {key: int.from_bytes(v, "little") for key, v in zip(wanted, values, strict=True)}
    stored = StoredArray(tokens, np.dtype(DTYPES[code]))
    width = stored.dtype.itemsize
    check_size(tokens, found.get("last", 0) + found.get("last length", 0) * width, index.url)
    is_shifted = found.get("start") or found.get("first document") or tokens.size % width
    if is_shifted or found.get("last document", 0) > count:
        raise damaged(index, "it does not run from the first token to the last sequence")
    documents = MegatronIndex(index, count, count, tokens.size // width, width, lengths_at)
    # Some tools merge datasets without merging their document indexes.
    if found.get("last document") == count:
        documents = replace(documents, num_documents=entries - 1, documents_at=documents_at)
    return stored, documents


async def _labels_of(tokens: File, probe: Probe) -> File | None:
    """Find the labels that GPT-NeoX writes as a second dataset."""
    stem = tokens.name.removesuffix("_document.bin")
    if stem != tokens.name:
        for name in (stem, stem.removesuffix("_text")):
            if labels := await probe.beside(tokens, name + _LABELS):
                return labels
    return None


async def _open_labels(file: File, shard: Shard, probe: Probe) -> AtLeast:
    if (index := await probe.beside(file, f"{file.name[:-4]}.idx")) is None:
        raise damaged(file, "its .idx is missing")
    labels, documents = await _open(file, index, await probe.head(index), probe.session)
    if documents.num_tokens != shard.num_tokens or labels.dtype.kind != "i":
        raise DataError(
            f"{file.url} does not hold a signed label for each of the {shard.num_tokens:,} tokens "
            f"of {shard.url}. Pass mask=False to train on every token."
        )
    return AtLeast(labels, 0)
