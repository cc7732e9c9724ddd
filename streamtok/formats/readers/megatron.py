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
from streamtok.storage import File, Session

_MAGIC = b"MMIDIDX\0\0"
_LEGACY_MAGIC = b"TNTIDX\0\0"
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_LABELS = "_label_document.bin"


async def claim(files: list[File], probe: Probe) -> Claim:
    claimed: Claim = {}
    chosen = set(files)
    shards: dict[File, ContiguousShard] = {}
    label_files: set[File] = set()

    async def take(file: File) -> None:
        stem = file.name[:-4]
        tokens = file if file.name.endswith(".bin") else await probe.beside(file, f"{stem}.bin")
        index = file if file.name.endswith(".idx") else await probe.beside(file, f"{stem}.idx")
        if tokens is None or index is None or (file is index and tokens in chosen):
            return
        claimed[index] = []
        head, tokens_head = await for_each(probe.head, [index, tokens])
        is_anothers = not head.startswith((_MAGIC, _LEGACY_MAGIC))
        if is_anothers and file is tokens and probe.options.document_index is False:
            return
        shard = await _open(tokens, index, head, tokens_head, probe.session)
        if labels := await _labels_of(tokens, probe):
            label_files.add(labels)
            if probe.options.mask is not False:
                shard = replace(shard, mask=await _open_labels(labels, shard, probe))
        shards[file] = shard

    await for_each(take, [file for file in files if file.name.endswith((".bin", ".idx"))])
    for file, shard in shards.items():
        is_mask = shard.tokens.file in label_files
        claimed[file] = [] if is_mask else [shard]
        if not is_mask and shard.tokens.file.name.endswith(_LABELS) and shard.dtype.kind == "i":
            raise DataError(
                f"{shard.url} holds labels, not tokens. Pass the NAME_document or "
                "NAME_text_document that it goes with, beside which NAME_label_document is found."
            )
    return claimed


async def _open(
    tokens: File, index: File, head: bytes, tokens_head: bytes, session: Session
) -> ContiguousShard:
    """Open a `.bin` and an `.idx` that starts with `head`, having checked that they agree."""
    if head.startswith(_LEGACY_MAGIC):
        raise DataError(
            f"{index.url} is an index of the old `lazy` or `cached` kind. Load the dataset with "
            "the tool that wrote it and pass its items to st.write, or preprocess it again with "
            "--dataset-impl mmap."
        )
    if not head.startswith(_MAGIC):
        raise DataError(
            f"{index.url} does not start as a Megatron index does. If it is damaged, copy it "
            f"again. If it is another tool's, open {tokens.url} with document_index=False and "
            "its dtype."
        )
    dtype, layout = _parse(tokens, index, head)
    documents = await _checked(layout, tokens, session)
    stored = StoredArray(tokens, dtype)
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
    lengths_at: int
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
        is_last = stop == self.num_sequences
        count = stop - first + 1 - is_last
        edges = await read_array(session, self.file, "<i8", self.starts_at + 8 * first, count)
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
    if code not in _DTYPES:
        kind = "floating-point numbers" if code in (6, 7) else "an unknown type"
        raise DataError(
            f"{file.url} has dtype code {code}, which means {kind}, not token ids. Check that it "
            "is a token dataset and is undamaged."
        )
    return np.dtype(_DTYPES[code])


def _parse(tokens: File, index: File, head: bytes) -> tuple[np.dtype[Any], MegatronIndex]:
    version, code, count, entries = struct.unpack_from("<QBQQ", head.ljust(34, b"\0"), 9)
    if version != 1:
        raise DataError(
            f"{index.url} is an index of version {version}, and only Megatron's version 1 is "
            "known (Fast-LLM writes 2 and 3). To read just the tokens, move the index away and "
            "pass their dtype."
        )
    dtype = token_dtype(index, code)
    is_fairseq = index.size == 26 + 12 * count
    lengths_at = 26 if is_fairseq else 34
    if not is_fairseq:
        size = 34 + 12 * count + 8 * entries
        if count and index.size == size + count:
            raise DataError(
                f"{index.url} describes multimodal data, in which some sequences may be images "
                "and not tokens. Preprocess the text alone."
            )
        check_size(index, size, "its header")
    return dtype, MegatronIndex(
        file=index,
        num_tokens=tokens.size // dtype.itemsize,
        num_sequences=count,
        num_documents=entries - 1,
        token_bytes=dtype.itemsize,
        starts_at=lengths_at + 4 * count,
        lengths_at=lengths_at,
        documents_at=None if is_fairseq or entries == 0 else 34 + 12 * count,
    )


async def _checked(index: MegatronIndex, tokens: File, session: Session) -> MegatronIndex:
    """Check an index's ends against the tokens, and settle what its documents are."""
    count, width = index.num_sequences, index.token_bytes
    wanted: dict[str, tuple[int, int]] = {}
    if count:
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


async def _labels_of(tokens: File, probe: Probe) -> File | None:
    """Find the labels that GPT-NeoX writes as a second dataset."""
    stem = tokens.name.removesuffix("_document.bin")
    if stem != tokens.name:
        for name in (stem, stem.removesuffix("_text")):
            if labels := await probe.beside(tokens, name + _LABELS):
                return labels
    return None


async def _open_labels(file: File, shard: ContiguousShard, probe: Probe) -> StoredLabels:
    if (index := await probe.beside(file, f"{file.name[:-4]}.idx")) is None:
        raise damaged(file, "its .idx is missing")
    labels = await _open(file, index, await probe.head(index), b"", probe.session)
    if labels.num_tokens != shard.num_tokens or labels.dtype.kind != "i":
        raise DataError(
            f"{file.url} should hold a signed label for each of the {shard.num_tokens:,} tokens of "
            f"{shard.url}, but has {labels.num_tokens:,} of {labels.dtype}. Pass mask=False to "
            "train on every token."
        )
    return StoredLabels(file, labels.tokens.dtype)
