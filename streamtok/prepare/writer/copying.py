"""Copies a corpus token for token, with its documents and its mask."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from streamtok.concurrency import map_concurrently
from streamtok.corpus import Corpus
from streamtok.corpus.digests import Digest, find_digests
from streamtok.errors import DataError
from streamtok.formats.layout import Manifest, shared_record
from streamtok.prepare.writer.folders import Folder
from streamtok.prepare.writer.shards import Chunk, ShardWriter
from streamtok.progress import progress
from streamtok.space.boundaries import has_boundaries
from streamtok.space.columns import aligned, column_names, column_values
from streamtok.space.tokens import stored_corpus
from streamtok.storage import Session, with_session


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
    columns = {name: column_values(corpus, name, as_stored=True) for name in names}
    copied = 0

    def read(start: int, stop: int) -> Chunk:
        advance(stop - start)
        return with_session(partial(_fetch, corpus, copied + start, copied + stop))

    with progress(f"Copying {corpus.num_tokens:,} tokens", corpus.num_tokens) as advance:
        if not names and not has_boundaries(corpus):
            shards.add_tokens(corpus.num_tokens, read)
            return
        for values in aligned({"": corpus.document_ends()} | columns):  # No column has that name.
            ends = values.pop("")
            shards.add(np.diff(ends, prepend=copied), read, values)
            copied = int(ends[-1])
    if copied != corpus.num_tokens:
        raise DataError(f"A column of {corpus.shards[0].url} lacks values. Pass keep=[].")


async def _fetch(corpus: Corpus, start: int, stop: int, session: Session) -> Chunk:
    mask = await corpus.fetch(session, start, stop, "mask") if corpus.has_mask else None
    return await corpus.fetch(session, start, stop), mask


async def _check_source(corpus: Corpus, session: Session) -> None:
    """Compare the checksums that reading does not, or the copy would give damage new ones."""
    stored = stored_corpus(corpus).shards
    unchecked = [shard for shard in stored if not shard.checks_reads]
    digests = [*chain.from_iterable(await find_digests(unchecked, session))]

    async def check(digest: Digest) -> None:
        await digest.check(session)
        advance(digest.file.size)

    if total := sum(digest.file.size for digest in digests):
        with progress(f"Checking {total:,} bytes against their checksums", total) as advance:
            await map_concurrently(check, digests, at_once=4)
