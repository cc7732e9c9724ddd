"""`st.write`: documents, a flat array or a whole corpus, to shards in a folder."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from streamtok.corpus import Corpus
from streamtok.corpus.opening import checked_mask
from streamtok.formats import OpenOptions
from streamtok.formats.layout import Manifest
from streamtok.formats.raw import checked_dtype
from streamtok.limits import MAX_TOKENS, checked_int
from streamtok.prepare.writer.copying import copy_corpus, described_like, refuse_own_folder
from streamtok.prepare.writer.documents import batches_of, ended, flat_tokens
from streamtok.prepare.writer.folders import open_folder
from streamtok.prepare.writer.jobs import begin
from streamtok.prepare.writer.shards import reader_of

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
            "documents must be an iterable of token sequences or of dicts, or an array, not "
            f"{type(documents).__name__}. Of a table, pass its rows as dicts. Of a DatasetDict, "
            "pass one split."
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
    if (isinstance(documents, Corpus) or flat is not None) and options != OpenOptions():
        raise ValueError("column, mask and document_index name keys, but there are no dicts.")
    if flat is not None and keep:
        raise ValueError("keep names keys, but there are no dicts.")

    with begin(destination, [manifest], shard_tokens=shard_tokens, overwrite=overwrite) as job:
        with job.part() as part:
            shards = part.splits[name]
            if isinstance(documents, Corpus):
                copy_corpus(documents, shards, keep)
            elif flat is not None:
                shards.add_tokens(len(flat), reader_of(flat))
            else:
                for batch, columns in batches_of(documents, options, keep or []):
                    tokens, lengths, trained = ended(batch, eos_id)[:3]
                    shards.add(lengths, reader_of(tokens, trained), columns)
            part.finish()
        job.publish()
