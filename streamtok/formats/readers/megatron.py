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
from streamtok.formats.shard import AtLeast, Shard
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
                f"{index.url} does not start as a Megatron index does. Copy it again or, if it is "
                f"another tool's, open {tokens.url} with document_index=False and its dtype."
            )
        shard = await _open(tokens, tokens_head, index, head, probe)
        if labels := await _labels_of(tokens, probe):
            label_files.add(labels)
            if probe.options.mask is not False:
                shard = replace(shard, mask=await _open_labels(labels, shard, probe))
        shards[file] = tokens, shard

    await for_each(take, [file for file in files if file.name.endswith((".bin", ".idx"))])
    for file, (tokens, shard) in shards.items():
        claimed[file] = [] if tokens in label_files else [shard]
        if claimed[file] and tokens.name.endswith(_LABELS) and shard.dtype.kind == "i":
            raise DataError(f"{shard.url} holds labels, not tokens. Pass the tokens beside it.")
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


async def _open(file: File, tokens_head: bytes, index: File, head: bytes, probe: Probe) -> Shard:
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
    # What the index lacks is an empty range, which reads as 0.
    ranges = [(starts_at, 8), (documents_at - 8, 8), (starts_at - 4, 4)] if count else [(0, 0)] * 3
    ranges += [(documents_at, 8), (index.size - 8, 8)] if entries else [(0, 0)] * 2
    values = await probe.session.read_many([(index, at, at + size) for at, size in ranges])
    start, last, last_length, first_document, last_document = (
        int.from_bytes(value, "little") for value in values
    )
    shard = contiguous("megatron", file, tokens_head, DTYPES[code])
    width = shard.dtype.itemsize
    check_size(file, last + last_length * width, index.url)
    if start or first_document or file.size % width or last_document > count:
        raise damaged(index, "it does not run from the first token to the last sequence")
    documents = MegatronIndex(index, count, count, shard.num_tokens, width, lengths_at)
    # Some tools merge datasets without merging their document indexes.
    if entries and last_document == count:
        documents = replace(documents, num_documents=entries - 1, documents_at=documents_at)
    return replace(shard, documents=documents)


async def _labels_of(tokens: File, probe: Probe) -> File | None:
    """Find the labels that GPT-NeoX writes as a second dataset."""
    stem = tokens.name.removesuffix("_document.bin")
    if stem == tokens.name:
        return None
    labels = await probe.beside(tokens, stem + _LABELS)
    return labels or await probe.beside(tokens, stem.removesuffix("_text") + _LABELS)


async def _open_labels(file: File, shard: Shard, probe: Probe) -> AtLeast:
    if (index := await probe.beside(file, f"{file.name[:-4]}.idx")) is None:
        raise damaged(file, "its .idx is missing")
    labels = await _open(file, b"", index, await probe.head(index), probe)
    if labels.num_tokens != shard.num_tokens or labels.dtype.kind != "i":
        raise DataError(
            f"{file.url} does not hold a signed label for each of the {shard.num_tokens:,} tokens "
            f"of {shard.url}. Pass mask=False to train on every token."
        )
    return AtLeast(labels, 0)
