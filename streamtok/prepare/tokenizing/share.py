"""One part of a job: its records in, its shards out.

With each complete shard it saves a checksum of the text stored so far. A second run reads that text
again without tokenizing it, and goes on only if the checksum agrees.
"""

import json
import logging
import struct
import zlib
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.support.columns import Documents
from streamtok.prepare.tokenizing.documents import BadRecordError, Document, LeftOut
from streamtok.prepare.tokenizing.engines import Engine, Fast, step_chars
from streamtok.prepare.tokenizing.inputs import SKIPPED_SUFFIX, Advance
from streamtok.prepare.tokenizing.recipe import Recipe
from streamtok.prepare.tokenizing.sources import Readers, Source, readers_of
from streamtok.prepare.writer.folders import Append
from streamtok.prepare.writer.jobs import Job, Part, Record
from streamtok.prepare.writer.shards import ShardWriter, reader_of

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
    advance: Advance = lambda amount: None,
) -> Record:
    """Write a part, or what is left of it. The state in its record has its counts."""
    done = job.record(number)
    if saved := done or job.record(number, "saved"):
        was_fast = saved["state"]["engine"] == Fast.name
        if again or (was_fast and not fast):
            job.forget_part(number)
            saved = {}
        elif done:
            return done
        else:
            _log.warning("Continuing after the tokens that are stored.")
            fast = was_fast
    with job.part(number, saved) as part:
        with _Share(part, saved, recipe, recipe.fastest if fast else recipe.reference) as share:
            share.write(readers_of(sources, recipe.reading, number, job.num_parts), advance)
        return part.finish(share.state)


@dataclass(slots=True)
class _Split:
    """One corpus that the part writes, and how far through its documents the reading is."""

    name: str
    writer: ShardWriter
    num_stored: int
    num_read: int = 0
    checksum: int = 0


class _Entry(NamedTuple):
    document: Document
    kept: tuple[Any, ...]
    split: _Split
    checksum_before: int


class _Share(ExitStack):
    def __init__(self, part: Part, saved: Record, recipe: Recipe, engine: Engine) -> None:
        super().__init__()
        self._folder, self._part, self._recipe, self._engine = part.job.folder, part, recipe, engine
        writers = part.splits.items()
        self._splits = {name: _Split(name, writer, writer.num_stored) for name, writer in writers}
        part_suffix = f".part-{part.number}" if part.job.num_parts > 1 else ""
        self._skipped_name = f"{recipe.options.name}{part_suffix}{SKIPPED_SUFFIX}"
        self._append_skipped: Append | None = None
        self.state: dict[str, Any] = {
            "checksums": saved["state"]["checksums"] if saved else {},  # Of complete shards.
            "engine": engine.name,
            "num_records": 0,
            "num_quoting": 0,
            "left_out": Counter(),
            "ignored": Counter(),
            "skipped_list": None,
        }

    def write(self, readers: Readers, advance: Advance) -> None:
        pending: deque[tuple[list[_Entry], Future[Documents]]] = deque()
        pool = ThreadPoolExecutor(_BATCHES_AT_ONCE, "streamtok-tokenize")
        self.callback(pool.shutdown, cancel_futures=True)
        with closing(self._batches(self._entries(readers, advance))) as batches:
            for batch in batches:
                documents = [entry.document for entry in batch]
                pending.append((batch, pool.submit(self._recipe.encode, documents, self._engine)))
                if len(pending) > _BATCHES_AT_ONCE:
                    self._store(*pending.popleft())
        while pending:
            self._store(*pending.popleft())
        self.state["checksums"] = {name: split.checksum for name, split in self._splits.items()}

    def _entries(self, readers: Readers, advance: Advance) -> Iterator[_Entry]:
        recipe, options = self._recipe, self._recipe.options
        held_out_below = options.val_fraction * (1 << 32)
        last_quoting = 0
        for reader in readers:
            source_split = self._splits[recipe.split_name(reader.source.split)]
            may_hold_out = held_out_below > 0 and source_split is self._splits.get(options.name)
            for number, record in reader.records(advance):
                self.state["num_records"] += type(record) is not Document or record.starts_text
                try:
                    prepared = recipe.prepare(record)
                except BadRecordError as error:
                    self._skip(reader.name, reader.unit, reader.num_before + number, str(error))
                    continue
                if isinstance(prepared, LeftOut):
                    self.state["left_out"][prepared.reason] += 1
                    continue
                documents, checksum, key, kept, is_quoting, ignored = prepared
                self.state["ignored"].update(ignored)
                if is_quoting and last_quoting != self.state["num_records"]:  # Once for each text.
                    last_quoting = self.state["num_records"]
                    self.state["num_quoting"] += 1
                # Chosen by content, so that copies of a document never fall on both sides.
                is_held_out = may_hold_out and _scrambled(key) < held_out_below
                split = self._splits[options.val_name] if is_held_out else source_split
                for document in documents:
                    before = split.checksum
                    split.checksum = zlib.crc32(struct.pack("<I", checksum), before)
                    yield _Entry(document, kept, split, before)

    def _skip(self, name: str, unit: str, number: int, reason: str) -> None:
        if not self._recipe.options.skip_bad:
            raise DataError(f"{name}, {unit} {number}, {reason}. To skip it, pass skip_bad=True.")
        if self._append_skipped is None:
            self._append_skipped = self.enter_context(self._folder.create(self._skipped_name))
            self.state["skipped_list"] = self._skipped_name
        line = json.dumps({"file": name, unit: number, "why": reason})
        self._append_skipped(f"{line}\n".encode())
        self.state["left_out"]["bad"] += 1

    def _batches(self, entries: Iterator[_Entry]) -> Generator[list[_Entry], None, None]:
        """Yield the documents that are not stored yet, having checked those that are."""
        changed = ChangedError(
            f"{self._folder.url()} holds an interrupted job, but text that it has stored has "
            "changed. Run it as it was, or start again with overwrite=True."
        )
        most_chars = min(BATCH_CHARS, step_chars() * (2 if isinstance(self._engine, Fast) else 1))
        documents_per_record = 2 if self._recipe.kind == "pairs" else 1
        stored = self.state["checksums"]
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
            elif split.num_read == split.num_stored and split.checksum != stored[split.name]:
                raise changed
        if any(split.num_read < split.num_stored for split in self._splits.values()):
            raise changed
        if batch:
            yield batch

    def _store(self, batch: list[_Entry], encoded: Future[Documents]) -> None:
        for split in self._splits.values():
            if not (entries := [entry for entry in batch if entry.split is split]):
                continue
            ids, lengths, mask = encoded.result()[:3]
            if len(entries) < len(batch):
                is_ours = np.array([entry.split is split for entry in batch])
                wanted, lengths = is_ours.repeat(lengths), lengths[is_ours]
                ids, mask = ids[wanted], None if mask is None else mask[wanted]
            names = enumerate(self._recipe.options.keep)
            columns = {name: [entry.kept[place] for entry in entries] for place, name in names}
            num_shards, first = len(split.writer.shards), split.writer.num_documents
            split.writer.add(lengths, reader_of(ids, mask), columns)
            if len(split.writer.shards) > num_shards:
                # A shard is completed by the first document that does not fit in it.
                unstored = entries[split.writer.num_stored - first]
                self.state["checksums"][split.name] = unstored.checksum_before
                self._part.save(self.state)


def _scrambled(checksum: int) -> int:
    """Spread the checksums of similar texts evenly. Which documents are held out depends on it."""
    mixed = checksum * 0x9E3779B1 & 0xFFFFFFFF
    return (mixed ^ mixed >> 16) * 0x85EBCA6B & 0xFFFFFFFF
