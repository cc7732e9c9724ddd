"""Copies a corpus token for token, with its documents and its mask."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import map_concurrently
from streamtok.corpus import Corpus
from streamtok.corpus.columns import column_chunks, column_names
from streamtok.corpus.digests import Digest, find_digests
from streamtok.corpus.stitched import stored_corpus
from streamtok.formats.layout import Manifest
from streamtok.formats.readers.manifest import CheckedShard
from streamtok.formats.support.decoding import DecodedShard
from streamtok.progress import progress
from streamtok.storage import Session, with_session
from streamtok.writer.folders import Folder
from streamtok.writer.shards import Columns, Piece, Reader, ShardWriter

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
    first, *others = [getattr(shard, "tokenizer", None) for shard in corpus.shards]
    is_whole = "slice" not in corpus.fingerprint and corpus.has_mask and corpus.has_index
    are_pairs = is_whole and all(getattr(shard, "pairs", False) for shard in corpus.shards)
    return replace(
        manifest,
        eos_id=corpus.eos_id,
        bos_id=corpus.bos_id,
        tokenizer=first if all(other == first for other in others) else None,
        pairs=manifest.pairs or are_pairs,
    )


def copy_corpus(corpus: Corpus, shards: ShardWriter, keep: Sequence[str] | None) -> None:
    """Copy the columns to `keep`, or by default all of them."""
    with_session(partial(_check_source, corpus))
    names = column_names(corpus) if keep is None else keep
    chunks = column_chunks(corpus, names, as_stored=True)
    held = {name: np.empty(0, object) for name in names}

    def next_values(count: int) -> Columns:
        while names and len(held[names[0]]) < count:
            held.update({n: np.concatenate([held[n], more]) for n, more in next(chunks).items()})
        taken = {name: values[:count] for name, values in held.items()}
        held.update({name: values[count:] for name, values in held.items()})
        return taken

    with progress(f"Copying {corpus.num_tokens:,} tokens", corpus.num_tokens) as advance:
        source = _ReadAhead(corpus, advance)
        if not (names or corpus.has_index) and corpus.eos_id is None and corpus.bos_id is None:
            shards.add_tokens(corpus.num_tokens, source.reader_from(0))
            return
        start = 0
        for ends in corpus.document_ends():
            lengths = np.diff(ends, prepend=start)
            shards.add_documents(lengths, source.reader_from(start), next_values(len(ends)))
            start = int(ends[-1])


async def _check_source(corpus: Corpus, session: Session) -> None:
    """Compare the checksums that reading does not, or the copy would give damage new ones."""
    stored = stored_corpus(corpus).shards
    unchecked = [shard for shard in stored if not isinstance(shard, CheckedShard)]
    digests = [digest for own in await find_digests(unchecked, session) for digest in own]

    for shard in stored:
        if isinstance(shard, DecodedShard):
            await shard.check_copy(session)

    async def check(digest: Digest) -> None:
        if not await digest.matches(session):
            raise digest.mismatch()
        advance(digest.file.size)

    if total := sum(digest.file.size for digest in digests):
        with progress(f"Checking {total:,} bytes against their checksums", total) as advance:
            await map_concurrently(check, digests, at_once=4)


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

    def _read(self, start: int, stop: int) -> Piece:
        if stop > self._start + len(self._tokens):
            self._start, self._tokens = start, np.empty(0)
            self._tokens, self._mask = with_session(self._fetch)
        self._advance(stop - start)
        wanted = slice(start - self._start, stop - self._start)
        return self._tokens[wanted], None if self._mask is None else self._mask[wanted]

    async def _fetch(self, session: Session) -> Piece:
        corpus, start = self._corpus, self._start
        stop = min(corpus.num_tokens, start + _READ_AHEAD_BYTES // corpus.dtype.itemsize)
        mask = await corpus.fetch(session, start, stop, "mask") if corpus.has_mask else None
        return await corpus.fetch(session, start, stop), mask
