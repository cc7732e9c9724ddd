"""`st.write`: documents, a flat array or a whole corpus, to shards in a folder."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from streamtok.concurrency import map_concurrently
from streamtok.corpus import Corpus
from streamtok.corpus.digests import Digest, find_digests
from streamtok.corpus.opening import checked_mask
from streamtok.errors import DataError
from streamtok.formats import OpenOptions
from streamtok.formats.layout import Manifest, shared_record
from streamtok.formats.raw import checked_dtype
from streamtok.limits import MAX_TOKENS, checked_int
from streamtok.prepare.writer.documents import batches_of, flat_tokens, with_edge
from streamtok.prepare.writer.folders import Folder, open_folder
from streamtok.prepare.writer.jobs import begin
from streamtok.prepare.writer.shards import Chunk, ShardWriter, reader_of
from streamtok.progress import progress
from streamtok.space.boundaries import has_boundaries
from streamtok.space.columns import aligned, column_names, column_values
from streamtok.space.tokens import stored_corpus
from streamtok.storage import Session, with_session

DEFAULT_SHARD_TOKENS = 1 << 28


def write(
    folder: str | os.PathLike[str],
    documents: Iterable[Any] | Corpus,
    *,
    dtype: DTypeLike,
    shard_tokens: int = DEFAULT_SHARD_TOKENS,
    name: str = "train",
    eos_id: int | None = None,
    keep: Iterable[str] | None = None,
    column: str | None = None,
    mask: str | Sequence[str] | Literal[False] | None = None,
    document_index: str | Literal[True] = True,
    pairs: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Store tokens as `.bin` shards that nanoGPT, Megatron and `open_corpus` all read.

    If the write fails or is killed, nothing opens as a corpus, and it can simply be run again.

    Args:
        folder: A local path or an fsspec URL.
        documents: An iterable of documents, each a sequence of ids, a `(tokens, mask)` tuple
            whose mask is true where a token is trained on, or a dict such as `{"input_ids": ...,
            "labels": ...}`. It is read once, on the calling thread. Or a `datasets.Dataset`. Or
            one flat array, which is stored with no document boundaries. Or a corpus, which is
            copied token for token with its documents, mask and columns.
        dtype: uint8, uint16, uint32, int32 or int64. An id that does not fit is an error.
        shard_tokens: The most tokens in a shard. Documents are never split, so a longer one gets
            a shard of its own.
        name: Starts the name of each file, so that "train" and "val" can share a folder.
        eos_id: Appended to each document that does not already end with it, and recorded for
            `open_corpus`. For a flat array or a corpus it is only recorded.
        keep: Keys of the dicts to store for each document, for `corpus.column`.
        column: The key that holds the tokens. By default `input_ids`, then `tokens`.
        mask: The key that says what to train on, or `False` for none, even if the documents
            look padded. By default it is known by its name, as in a table that `open_corpus` reads.
        document_index: The key that says where documents begin inside a packed record, or
            `"rows"` if each record is one. By default it is known by its name.
        pairs: Whether the documents are preference pairs, for `st.pairs`: chosen, then rejected.
        overwrite: Whether to replace a corpus of this name, once the new one is complete.
        storage_options: Passed to the fsspec filesystem: credentials, an endpoint and so on.
    """
    if not (document_index is True or (isinstance(document_index, str) and document_index)):
        raise ValueError(f'document_index must be a key or "rows", not {document_index!r}.')
    options = OpenOptions(column=column, mask=checked_mask(mask), document_index=document_index)
    destination = open_folder(folder, storage_options)
    dtype_name = checked_dtype(dtype).name
    shard_tokens = checked_int("shard_tokens", shard_tokens, 1, MAX_TOKENS)
    if eos_id is not None:
        eos_id = checked_int("eos_id", eos_id, 0, int(np.iinfo(dtype_name).max))
    is_table = hasattr(documents, "columns") and hasattr(documents, "shape")
    if is_table or isinstance(documents, str | bytes | os.PathLike | Mapping):
        raise TypeError(
            f"documents must be lists of ids, dicts or an array, not {type(documents).__name__}. "
            "Of a table, pass its rows as dicts. Of a DatasetDict, pass one split."
        )
    if keep is not None:
        keep = [keep] if isinstance(keep, str) else [*dict.fromkeys(keep)]
        if not all(isinstance(key, str) and key for key in keep):
            raise ValueError(f'keep must be a list of keys, such as ["id"], not {keep!r}.')
    manifest = Manifest(name=name, dtype=dtype_name, eos_id=eos_id, pairs=bool(pairs))
    flat = None if isinstance(documents, Corpus) else flat_tokens(documents)
    if isinstance(documents, Corpus):
        refuse_own_folder(documents, destination)
        documents = documents if eos_id is None else replace(documents, eos_id=eos_id)
        manifest = described_like(documents, manifest)
    has_dicts = flat is None and not isinstance(documents, Corpus)
    if (options != OpenOptions() and not has_dicts) or (keep and flat is not None):
        raise ValueError("keep, column, mask and document_index name keys, but there are no dicts.")

    with begin(destination, [manifest], shard_tokens, overwrite) as job, job.part() as part:
        shards = part.splits[name]
        if isinstance(documents, Corpus):
            copy_corpus(documents, shards, keep)
        elif flat is not None:
            shards.add_tokens(len(flat), reader_of(flat))
        else:
            for batch, columns in batches_of(documents, options, keep or []):
                ended = with_edge(batch, () if eos_id is None else (eos_id,), at_end=True)
                shards.add(ended.lengths, reader_of(ended.tokens, ended.mask), columns)
        job.publish([part.finish()])


def refuse_own_folder(corpus: Corpus, destination: Folder) -> None:
    resolve = os.path.realpath if destination.store.is_local else str
    stored = stored_corpus(corpus).shards
    folders = {shard.url.rpartition("/")[0] for shard in stored if "/" in shard.url}
    # Folders are read recursively, so one further up would hold the tokens twice too.
    inside = f"{resolve(destination.url())}/"
    if any(f"{resolve(folder)}/".startswith(inside) for folder in folders):
        raise ValueError(f"{destination.url()} holds what is being copied. Use another folder.")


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
    unchecked = [shard for shard in stored_corpus(corpus).shards if not shard.checks_reads]
    digests = [*chain.from_iterable(await find_digests(unchecked, session))]

    async def check(digest: Digest) -> None:
        await digest.check(session)
        advance(digest.file.size)

    if total := sum(digest.file.size for digest in digests):
        with progress(f"Checking {total:,} bytes against their checksums", total) as advance:
            await map_concurrently(check, digests, at_once=4)
