"""One part of a job: its records in, its shards out.

With each complete shard it saves a checksum of the text stored so far. A second run reads that text
again without tokenizing it, and goes on only if the checksum agrees.
"""

import json
import logging
import struct
import zlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamtok.errors import DataError
from streamtok.prepare.tokenizing.encoder import Encoder, Tokens
from streamtok.prepare.tokenizing.engines import step_chars
from streamtok.prepare.tokenizing.inputs import SKIPPED_SUFFIX
from streamtok.prepare.tokenizing.recipe import Recipe
from streamtok.prepare.tokenizing.records import BadRecordError, Document, LeftOut
from streamtok.prepare.tokenizing.sources import Source, reader_of, shares
from streamtok.prepare.writer import shards
from streamtok.prepare.writer.folders import Append
from streamtok.prepare.writer.jobs import Job, Part

_log = logging.getLogger("streamtok")

BATCH_CHARS = 1 << 24
_BATCHES_AT_ONCE = 2  # The tokenizer spreads one over all cores. The second fills Python's gaps.
_CHARS_PER_DOCUMENT = 256  # What one costs in memory besides its text, so short ones add up too.


class ChangedError(DataError):
    pass


def write_share(
    job: Job,
    number: int,
    sources: Sequence[Source],
    recipe: Recipe,
    *,
    fast: bool,
    again: bool = False,
    advance: Callable[[float], None] = lambda amount: None,
) -> dict[str, Any]:
    """Write a part, or what is left of it. Return its state, which has its counts."""
    done = job.record(number)
    if earlier := done or job.record(number, "saved"):
        was_fast = earlier["state"]["engine"] == "gigatoken"
        if again or (was_fast and not fast):
            job.forget_part(number)
        elif done:
            return done["state"]
        else:
            _log.warning("Continuing after the tokens that are stored.")
            fast = was_fast
    with job.part(number) as part:
        with ExitStack() as stack:
            share = _Share(job, number, part, recipe, recipe.encoder(fast), stack)
            share.write(shares(sources, number, job.num_parts), advance)
        part.finish(share.state())
    return share.state()


@dataclass(slots=True)
class _Split:
    """One corpus that the part writes, and how far through its documents the reading is."""

    writer: shards.ShardWriter
    num_stored: int
    stored_checksum: int
    num_read: int = 0
    checksum: int = 0


class _Entry(NamedTuple):
    document: Document
    kept: tuple[Any, ...]
    split: _Split
    checksum_before: int


class _Share:
    def __init__(
        self, job: Job, number: int, part: Part, recipe: Recipe, encoder: Encoder, stack: ExitStack
    ) -> None:
        self._folder, self._part, self._recipe, self._encoder = job.folder, part, recipe, encoder
        self._stack = stack
        saved = part.state["checksums"] if part.state else {}
        self._splits = {
            name: _Split(writer, writer.num_stored, saved.get(name, 0))
            for name, writer in part.splits.items()
        }
        self._num_records = self._num_quoting = 0
        self._left_out: Counter[str] = Counter()
        self._ignored: Counter[str] = Counter()
        part_suffix = f".part-{number}" if job.num_parts > 1 else ""
        self._skipped_name = f"{recipe.options.name}{part_suffix}{SKIPPED_SUFFIX}"
        self._append_skipped: Append | None = None

    def state(self) -> dict[str, Any]:
        return {
            "checksums": {name: split.stored_checksum for name, split in self._splits.items()},
            "engine": self._encoder.engine,
            "num_records": self._num_records,
            "num_quoting": self._num_quoting,
            "left_out": dict(self._left_out),
            "ignored": dict(self._ignored),
            "skipped_list": self._append_skipped and self._skipped_name,
        }

    def write(self, ranges: list[tuple[Source, range]], advance: Callable[[float], None]) -> None:
        pending: deque[tuple[list[_Entry], Future[Tokens]]] = deque()
        pool = ThreadPoolExecutor(_BATCHES_AT_ONCE, "streamtok-tokenize")
        self._stack.callback(pool.shutdown, cancel_futures=True)
        with closing(self._batches(self._entries(ranges, advance))) as batches:
            for batch in batches:
                documents = [entry.document for entry in batch]
                pending.append((batch, pool.submit(self._encoder.encode, documents)))
                if len(pending) > _BATCHES_AT_ONCE:
                    self._store(*pending.popleft())
        while pending:
            self._store(*pending.popleft())
        for split in self._splits.values():
            split.stored_checksum = split.checksum

    def _entries(
        self, ranges: list[tuple[Source, range]], advance: Callable[[float], None]
    ) -> Iterator[_Entry]:
        recipe, options = self._recipe, self._recipe.options
        held_out_below = options.val_fraction * (1 << 32)
        was_quoting = False
        for source, share in ranges:
            reader = reader_of(source, share, recipe.reading)
            source_split = self._splits[recipe.split_name(source.split)]
            may_hold_out = held_out_below > 0 and source_split is self._splits.get(options.name)
            for number, record in reader.records(advance):
                is_new = type(record) is not Document or record.starts_text
                self._num_records += is_new
                try:
                    prepared = recipe.prepare(record)
                except BadRecordError as error:
                    self._skip(reader.name, reader.unit, reader.place(number), str(error))
                    continue
                if isinstance(prepared, LeftOut):
                    self._left_out[prepared.reason] += 1
                    continue
                documents, checksums, key, kept, is_quoting, ignored = prepared
                for name in ignored:
                    self._ignored[name] += 1
                was_quoting = was_quoting and not is_new  # A long text's pieces count once.
                self._num_quoting += is_quoting and not was_quoting
                was_quoting = was_quoting or is_quoting
                # Chosen by content, so that copies of a document never fall on both sides.
                is_held_out = may_hold_out and _scrambled(key) < held_out_below
                split = self._splits[options.val_name] if is_held_out else source_split
                for document, checksum in zip(documents, checksums, strict=True):
                    before = split.checksum
                    split.checksum = zlib.crc32(struct.pack("<I", checksum), before)
                    yield _Entry(document, kept, split, before)

    def _skip(self, name: str, unit: str, number: int, reason: str) -> None:
        if not self._recipe.options.skip_bad:
            raise DataError(
                f"{name}, {unit} {number}, {reason}. With skip_bad=True, such records are listed "
                "in a file and left out."
            )
        if self._append_skipped is None:
            self._append_skipped = self._stack.enter_context(
                self._folder.create(self._skipped_name)
            )
        self._append_skipped(
            json.dumps({"file": name, unit: number, "why": reason}).encode() + b"\n"
        )
        self._left_out["bad"] += 1

    def _batches(self, entries: Iterator[_Entry]) -> Generator[list[_Entry], None, None]:
        """Yield the documents that are not stored yet, having checked those that are."""
        changed = ChangedError(
            f"{self._folder.url()} holds an interrupted job, which cannot continue because text "
            "that it has already tokenized has changed. Run it as it was, or start again with "
            "overwrite=True."
        )
        most_chars = min(BATCH_CHARS, step_chars() * (2 if self._encoder.fast else 1))
        documents_per_record = 2 if self._recipe.kind == "pairs" else 1
        batch: list[_Entry] = []
        num_chars = 0
        for entry in entries:
            split = entry.split
            split.num_read += 1
            if split.num_read > split.num_stored:
                batch.append(entry)
                num_chars += len(entry.document.text) + _CHARS_PER_DOCUMENT
                if num_chars >= most_chars and len(batch) % documents_per_record == 0:
                    yield batch
                    batch, num_chars = [], 0
            elif split.num_read == split.num_stored and split.checksum != split.stored_checksum:
                raise changed
        if any(split.num_read < split.num_stored for split in self._splits.values()):
            raise changed
        if batch:
            yield batch

    def _store(self, batch: list[_Entry], encoded: Future[Tokens]) -> None:
        tokens = encoded.result()
        for split in self._splits.values():
            if not (entries := [entry for entry in batch if entry.split is split]):
                continue
            ids, lengths, mask = tokens
            if len(entries) < len(batch):
                ids, lengths, mask = tokens.of(np.array([entry.split is split for entry in batch]))
            names = enumerate(self._recipe.options.keep)
            columns = {name: [entry.kept[place] for entry in entries] for place, name in names}
            num_shards, first = len(split.writer.shards), split.writer.num_documents
            split.writer.add(lengths, shards.reader_of(ids, mask), columns)
            if len(split.writer.shards) > num_shards:
                # A shard is completed by the first document that does not fit in it.
                split.stored_checksum = entries[split.writer.num_stored - first].checksum_before
                self._part.save(self.state())


def _scrambled(checksum: int) -> int:
    """Spread the checksums of similar texts evenly. Which documents are held out depends on it."""
    mixed = checksum * 0x9E3779B1 & 0xFFFFFFFF
    return (mixed ^ mixed >> 16) * 0x85EBCA6B & 0xFFFFFFFF
