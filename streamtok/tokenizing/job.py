"""The tokenizing job. Its output depends on the text and the settings, and on nothing else.

With each complete shard the job saves a checksum of the text stored so far. A second run reads
that text again without tokenizing it, and goes on only if the checksum agrees.
"""

import hashlib
import logging
import struct
import zlib
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.layout import Manifest
from streamtok.progress import progress
from streamtok.tokenizing.cutting import Document, documents_of
from streamtok.tokenizing.encoder import BATCHES_AT_ONCE, STEP_CHARS, Encoder
from streamtok.tokenizing.sources import Input, read_texts
from streamtok.tokenizing.tokenizers import Encoded, Tokenizer
from streamtok.writer.folders import Folder
from streamtok.writer.jobs import EmptySplitError, begin
from streamtok.writer.shards import ShardWriter

_log = logging.getLogger("streamtok")

_BATCH_CHARS = STEP_CHARS
_CHARS_PER_DOCUMENT = 64  # What one costs in memory besides its text, so short ones add up too.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides the output, bar the text and the tokenizer. Named as the options are."""

    dtype: str
    shard_tokens: int
    eos_id: int | None
    bos_id: int | None
    field: str
    per_line: bool
    name: str
    val_name: str
    val_fraction: float


class _ChangedError(DataError):
    def __init__(self, folder: Folder) -> None:
        super().__init__(
            f"{folder.url()} holds an interrupted job, which cannot continue because text that it "
            "has already tokenized has changed. Run it as it was, or start again with --overwrite."
        )


def tokenize(
    inputs: list[Input], folder: Folder, tokenizer: Tokenizer, settings: Settings, overwrite: bool
) -> list[Manifest]:
    """Write the training corpus and any validation one, continuing an interrupted job."""
    job = _Job(inputs, folder, tokenizer, settings, overwrite)
    try:
        return job.run(may_continue=True)
    except _ChangedError:
        if not overwrite:
            raise
    return job.run(may_continue=False)


class _Split:
    """One corpus that the job writes, and how far through its documents the reading is."""

    def __init__(self, shards: ShardWriter, stored_checksum: int | None) -> None:
        self.shards = shards
        self.num_stored = shards.num_stored
        self.stored_checksum = stored_checksum
        self.num_read = 0
        self.checksum = 0


class _Entry(NamedTuple):
    document: Document
    split: _Split
    checksum_before: int


@dataclass
class _Job:
    inputs: list[Input]
    folder: Folder
    tokenizer: Tokenizer
    settings: Settings
    overwrite: bool

    def run(self, *, may_continue: bool) -> list[Manifest]:
        names = [self.settings.name] + [self.settings.val_name] * (self.settings.val_fraction > 0)
        identity = asdict(self.settings) | {
            "tokenizer": self.tokenizer.sha256,
            "input files": _digest([(each.file.url, each.format) for each in self.inputs]),
        }
        blanks = [self._blank(name) for name in names]
        size = self.settings.shard_tokens
        with begin(
            self.folder, blanks, shard_tokens=size, overwrite=self.overwrite, settings=identity
        ) as job:
            if job.published is None:
                with job.part() as self._part:
                    if not may_continue:
                        self._part.restart()
                    self._fill()
            try:
                published = job.publish()
            except EmptySplitError as error:
                if error.names == names:
                    raise DataError(
                        "The input files hold no text, so there is nothing to write."
                    ) from None
                raise DataError(
                    "With so few documents, --val-fraction leaves one split empty. Change it, make "
                    "each line a document with --per-line, or hold out corpus[-n:] instead."
                ) from None
        assert published is not None
        return published.manifests

    def _blank(self, name: str) -> Manifest:
        return Manifest(
            name=name,
            dtype=self.settings.dtype,
            eos_id=self.settings.eos_id,
            bos_id=self.settings.bos_id,
            tokenizer={k: getattr(self.tokenizer, k) for k in ("name", "vocab_size", "sha256")},
        )

    def _fill(self) -> None:
        part = self._part
        if part.state:
            _log.warning("Continuing after the tokens that are stored.")
        checksums = part.state or [None] * len(part.splits)
        splits = [_Split(*both) for both in zip(part.splits.values(), checksums, strict=True)]
        self._stream(splits)
        part.finish([split.checksum for split in splits])

    def _stream(self, splits: list[_Split]) -> None:
        pending: deque[tuple[list[_Entry], Future[Encoded]]] = deque()
        settings = self.settings
        encoder = Encoder(self.tokenizer, settings.dtype, settings.eos_id, settings.bos_id)
        with closing(encoder), closing(self._batches(splits)) as batches:
            for batch in batches:
                pending.append((batch, encoder.submit([entry.document for entry in batch])))
                if len(pending) > BATCHES_AT_ONCE:
                    self._store(splits, *pending.popleft())
            while pending:
                self._store(splits, *pending.popleft())

    def _documents(self) -> Iterator[Document]:
        total_bytes = sum(each.file.size for each in self.inputs)
        with progress(f"Tokenizing {total_bytes:,} bytes", total_bytes) as advance:
            for each in self.inputs:
                for text in read_texts(each, self.settings.field, self.settings.per_line, advance):
                    yield from documents_of(text, self.tokenizer)

    def _batches(self, splits: list[_Split]) -> Generator[list[_Entry], None, None]:
        """Yield the documents that are not stored yet, having checked those that are."""
        changed = _ChangedError(self.folder)
        held_out_below = self.settings.val_fraction * (1 << 32)
        batch: list[_Entry] = []
        num_chars = 0
        for document in self._documents():
            own = 0
            for piece in document.pieces:
                own = zlib.crc32(piece.encode(), own)
            # Chosen by content, so that copies of a document never fall on both sides.
            split = splits[_scrambled(own) < held_out_below]
            before = split.checksum
            split.checksum = zlib.crc32(struct.pack("<I??", own, *document[2:]), before)
            split.num_read += 1
            if split.num_read > split.num_stored:
                batch.append(_Entry(document, split, before))
                num_chars += sum(map(len, document.pieces)) + _CHARS_PER_DOCUMENT
                if num_chars >= _BATCH_CHARS:
                    yield batch
                    batch, num_chars = [], 0
            elif split.num_read == split.num_stored and split.checksum != split.stored_checksum:
                raise changed
        if any(split.num_read < split.num_stored for split in splits):
            raise changed
        if batch:
            yield batch

    def _store(self, splits: list[_Split], batch: list[_Entry], encoded: Future[Encoded]) -> None:
        ids, lengths = encoded.result()
        for split in splits:
            own = np.array([entry.split is split for entry in batch])
            num_shards, first = len(split.shards.shards), split.shards.num_documents
            split.shards.add(ids[own.repeat(lengths)], lengths[own])
            if len(split.shards.shards) > num_shards:
                # A shard is completed by the first document that does not fit in it.
                unstored = np.flatnonzero(own)[split.shards.num_stored - first]
                split.stored_checksum = batch[unstored].checksum_before
                self._part.save([each.stored_checksum for each in splits])


def _scrambled(checksum: int) -> int:
    """Spread the checksums of similar texts evenly. Which documents are held out depends on it."""
    mixed = checksum * 0x9E3779B1 & 0xFFFFFFFF
    return (mixed ^ mixed >> 16) * 0x85EBCA6B & 0xFFFFFFFF


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
