"""Copies a corpus token for token, with its documents and its mask."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import map_concurrently
from streamtok.corpus import Corpus
from streamtok.corpus.digests import Digest, find_digests
from streamtok.formats.layout import Manifest, shared_record
from streamtok.prepare.writer.folders import Folder
from streamtok.prepare.writer.shards import Chunk, Columns, Reader, ShardWriter
from streamtok.progress import progress
from streamtok.space.boundaries import has_boundaries
from streamtok.space.columns import aligned, column_names, column_values
from streamtok.storage import Session, with_session
from streamtok.subsets.stitched import stored_corpus

_READ_AHEAD_BYTES = 64 << 20


def refuse_own_folder(corpus: Corpus, destination: Folder) -> None:
    resolve = os.path.realpath if destination.store.is_local else str
    stored = stored_corpus(corpus).shards
    folders = {shard.url.rpartition("/")[0] for shard in stored if "/" in shard.url}
    # Folders are read recursively, so one further up would hold the tokens twice too.
    inside = f"{resolve(destination.url())}/"
    if any(f"{resolve(folder)}/".startswith(inside) for folder in folders):
        raise ValueError(
            f"{destination.url()} holds the corpus that is being copied, which would be replaced "
            "or else be there twice. Write to another folder."
        )


def described_like(corpus: Corpus, manifest: Manifest) -> Manifest:
    """Add what is known of a corpus to the manifest of its copy."""
    is_whole = "slice" not in corpus.fingerprint and corpus.has_mask and corpus.has_index
    are_pairs = is_whole and all(shard.pairs for shard in corpus.shards)
    return replace(
        manifest,
        eos_id=corpus.eos_id,
        bos_id=corpus.bos_id,
        tokenizer=shared_record(shard.tokenizer for shard in corpus.shards),
        pairs=manifest.pairs or are_pairs,
    )


def copy_corpus(corpus: Corpus, shards: ShardWriter, keep: Sequence[str] | None) -> None:
    """Copy the columns to `keep`, or by default all of them."""
    with_session(partial(_check_source, corpus))
    names = column_names(corpus) if keep is None else keep
    columns = _ColumnReader(corpus, names)
    with progress(f"Copying {corpus.num_tokens:,} tokens", corpus.num_tokens) as advance:
        source = _ReadAhead(corpus, advance)
        if not names and not has_boundaries(corpus):
            shards.add_tokens(corpus.num_tokens, source.reader_from(0))
            return
        start = 0
        for ends in corpus.document_ends():
            lengths = np.diff(ends, prepend=start)
            shards.add_documents(lengths, source.reader_from(start), columns.take(len(ends)))
            start = int(ends[-1])


async def _check_source(corpus: Corpus, session: Session) -> None:
    """Compare the checksums that reading does not, or the copy would give damage new ones."""
    stored = stored_corpus(corpus).shards
    unchecked = [shard for shard in stored if not shard.checks_reads]
    digests = [*chain.from_iterable(await find_digests(unchecked, session))]

    async def check(digest: Digest) -> None:
        if not await digest.matches(session):
            raise digest.mismatch()
        advance(digest.file.size)

    if total := sum(digest.file.size for digest in digests):
        with progress(f"Checking {total:,} bytes against their checksums", total) as advance:
            await map_concurrently(check, digests, at_once=4)


class _ColumnReader:
    """Hands out the values of columns in order, any number of documents at a time."""

    def __init__(self, corpus: Corpus, names: Sequence[str]) -> None:
        self._stored = aligned({key: column_values(corpus, key, as_stored=True) for key in names})
        self._unread = {name: np.empty(0, object) for name in names}

    def take(self, count: int) -> Columns:
        while any(len(values) < count for values in self._unread.values()):
            for name, more in next(self._stored).items():
                self._unread[name] = np.concatenate([self._unread[name], more])
        taken = {name: values[:count] for name, values in self._unread.items()}
        self._unread = {name: values[count:] for name, values in self._unread.items()}
        return taken


class _ReadAhead:
    """Serves reads that move forwards from a few large ones, as each opens a connection."""

    def __init__(self, corpus: Corpus, advance: Callable[[float], None]) -> None:
        self._corpus = corpus
        self._advance = advance
        self._start = 0
        self._tokens: NDArray[Any] = np.empty(0)
        self._mask: NDArray[Any] | None = np.empty(0) if corpus.has_mask else None

    def reader_from(self, origin: int) -> Reader:
        return lambda start, stop: self._read(origin + start, origin + stop)

    def _read(self, start: int, stop: int) -> Chunk:
        if stop > self._start + len(self._tokens):
            self._start, self._tokens = start, np.empty(0)
            self._tokens, self._mask = with_session(self._fetch)
        self._advance(stop - start)
        wanted = slice(start - self._start, stop - self._start)
        return self._tokens[wanted], None if self._mask is None else self._mask[wanted]

    async def _fetch(self, session: Session) -> Chunk:
        corpus, start = self._corpus, self._start
        stop = min(corpus.num_tokens, start + _READ_AHEAD_BYTES // corpus.dtype.itemsize)
        mask = await corpus.fetch(session, start, stop, "mask") if corpus.has_mask else None
        return await corpus.fetch(session, start, stop), mask
