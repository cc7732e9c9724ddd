"""`st.write`: documents, a flat array or a whole corpus, to shards in a folder."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.formats.layout import Manifest
from streamtok.formats.raw import checked_dtype
from streamtok.limits import MAX_TOKENS, checked_int
from streamtok.writer.copying import copy_corpus, refuse_own_folder
from streamtok.writer.documents import batches, flat_tokens
from streamtok.writer.draft import open_draft
from streamtok.writer.folders import Folder, open_folder
from streamtok.writer.shards import ShardWriter, reader_of

DEFAULT_SHARD_TOKENS = 1 << 28


def write(
    folder: str | os.PathLike[str],
    documents: Iterable[Any] | Corpus,
    *,
    dtype: DTypeLike,
    shard_tokens: int = DEFAULT_SHARD_TOKENS,
    name: str = "train",
    eos_id: int | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Store tokens as `.bin` shards that nanoGPT, Megatron and `open_corpus` all read.

    If the write fails or is killed, nothing opens as a corpus, and it can simply be run again.

    Args:
        folder: A local path or an fsspec URL.
        documents: An iterable of documents, each a sequence of ids or a `(tokens, mask)` tuple
            whose mask is true where a token is trained on. It is read once, on the calling
            thread. Or one flat array, which is stored with no document boundaries. Or a corpus,
            which is copied token for token with its documents and mask.
        dtype: uint8, uint16, uint32, int32 or int64. An id that does not fit is an error.
        shard_tokens: The most tokens in a shard. Documents are never split, so a longer one gets
            a shard of its own.
        name: Starts the name of each file, so that "train" and "val" can share a folder.
        eos_id: Appended to each document that does not already end with it, and recorded for
            `open_corpus`. For a flat array or a corpus it is only recorded.
        overwrite: Whether to replace a corpus of this name, once the new one is complete.
        storage_options: Passed to the fsspec filesystem: credentials, an endpoint and so on.
    """
    write_to(
        open_folder(folder, storage_options),
        documents,
        dtype=dtype,
        shard_tokens=shard_tokens,
        name=name,
        eos_id=eos_id,
        overwrite=overwrite,
    )


def write_to(
    destination: Folder,
    documents: Iterable[Any] | Corpus,
    *,
    dtype: DTypeLike,
    shard_tokens: int,
    name: str,
    eos_id: int | None,
    overwrite: bool,
) -> Manifest:
    dtype_name = checked_dtype(dtype).name
    shard_tokens = checked_int("shard_tokens", shard_tokens, 1, MAX_TOKENS)
    if eos_id is not None:
        eos_id = checked_int("eos_id", eos_id, 0, int(np.iinfo(dtype_name).max))
    if isinstance(documents, str | bytes | os.PathLike | Mapping):
        raise TypeError(
            "documents must be an iterable of token sequences, or an array, not "
            f"{type(documents).__name__}."
        )
    manifest = Manifest(name=name, dtype=dtype_name, eos_id=eos_id)
    if isinstance(documents, Corpus):
        refuse_own_folder(documents, destination)
        documents = documents if eos_id is None else replace(documents, eos_id=eos_id)
        manifest = replace(manifest, eos_id=documents.eos_id, bos_id=documents.bos_id)

    with open_draft(destination, manifest) as draft:
        if not overwrite:
            draft.refuse_existing()
            if draft.job is not None:
                raise DataError(
                    f"{destination.url()} holds an interrupted `streamtok tokenize` job named "
                    f"{name!r}. Run that again to continue it, or pass overwrite=True."
                )
        try:
            draft.begin()
            with ShardWriter(draft, shard_tokens) as shards:
                if isinstance(documents, Corpus):
                    copy_corpus(documents, shards)
                elif (flat := flat_tokens(documents)) is not None:
                    shards.add_tokens(len(flat), reader_of(flat))
                else:
                    for lengths, read in batches(documents, eos_id):
                        shards.add_documents(lengths, read)
                shards.finish()
            if not draft.manifest.shards:
                raise DataError(
                    "There are no tokens to write. If documents is a generator, check that "
                    "nothing has used it up."
                )
            draft.publish()
        except BaseException:
            draft.discard()
            raise
    return draft.manifest
