"""Opens a corpus: finds its files, learns their format, and checks a sample of their tokens."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast

import anyio
import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamtok.cache import default_cache_dir, entry_pattern
from streamtok.concurrency import in_thread
from streamtok.corpus.corpus import Corpus
from streamtok.corpus.files import select_files
from streamtok.corpus.fingerprint import fingerprint
from streamtok.corpus.sampling import Sampler
from streamtok.corpus.space import common_dtype
from streamtok.corpus.vocabulary import Record, require_one_vocabulary
from streamtok.errors import DataError
from streamtok.formats import OpenOptions, Probe, Shard, open_shards
from streamtok.formats.base import for_each
from streamtok.formats.memory import ArrayShard, SyntheticShard
from streamtok.formats.plausibility import check_sample
from streamtok.formats.raw import checked_dtype
from streamtok.limits import MAX_SHARDS, MAX_TOKENS, checked_int
from streamtok.storage import Listing, Match, Session, with_session
from streamtok.storage.files import DEFAULT_PATIENCE_S, Keep
from streamtok.storage.listing import natural_key

Location: TypeAlias = str | os.PathLike[str]


def open_corpus(
    source: Location | Iterable[Location] | NDArray[Any],
    *,
    dtype: DTypeLike | None = None,
    split: str | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    vocab_size: int | None = None,
    column: str | None = None,
    mask: str | Sequence[str] | Literal[False] | None = None,
    document_index: bool | str = True,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: Location | None = None,
    keep_bytes: float = 0,
    patience_s: float = DEFAULT_PATIENCE_S,
    check_dtype: bool = True,
    check_tokenizer: bool = True,
) -> Corpus:
    """Open token files where they lie. Only their headers and a small sample are read.

    Args:
        source: A file, folder, glob or fsspec URL, a list of those, or a NumPy array of tokens.
            The files of a folder or glob are joined in natural order (`train_2` before
            `train_10`), and the entries of a list in the order given.
        dtype: The stored type, for files that do not record it: uint8, uint16, uint32, int32 or
            int64. Files that do record it must agree.
        split: Take only the files with this word in their name or subfolder.
        eos_id: The id that ends a document. By default the one that `write` was given, if any.
        bos_id: The id that starts a document.
        vocab_size: Makes any id outside the vocabulary an error naming its shard and offset.
            By default the size that the shards record, if all do.
        column: Which column of a table holds the tokens. By default `input_ids`, then `tokens`.
        mask: Which column says what to train on, or several that must all say so, or `False` to
            ignore any stored mask.
        document_index: Whether to take document boundaries from the files, where they have them.
            Pass `False` if their rows are packed windows, to use `eos_id` or `bos_id` instead. For
            a table, also the column that records edges inside its rows, or `"rows"` for none.
        storage_options: Passed to the fsspec filesystem: credentials, an endpoint and so on.
        cache_dir: Where to keep document boundaries, and decoded copies of compressed files.
        keep_bytes: How much of what is fetched from a remote store to keep under `cache_dir`, for
            later epochs and for this machine's other ranks. By default, nothing.
        patience_s: How long to keep retrying a remote read before it becomes an error.
        check_dtype: Whether to refuse headerless files that look wider or narrower than `dtype`,
            or like something other than tokens.
        check_tokenizer: Whether to refuse to join or mix this corpus with tokens whose recorded
            tokenizer gives the ids other meanings.
    """
    if not isinstance(patience_s, int | float) or not patience_s > 0:
        raise ValueError(f"patience_s must be a positive number of seconds, not {patience_s!r}.")
    if split is not None and not (isinstance(split, str) and split):
        raise ValueError(f'split must be a word such as "train", not {split!r}.')
    if column is not None and not (isinstance(column, str) and column):
        raise ValueError(f"column must be a column's name, not {column!r}.")
    if document_index == "":
        raise ValueError('document_index must be True, False, "rows" or a column\'s name.')
    cache = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
    is_whole = isinstance(keep_bytes, float) and keep_bytes.is_integer()  # As in 500e9.
    keep_bytes = checked_int(
        "keep_bytes", int(keep_bytes) if is_whole else cast(int, keep_bytes), 0
    )
    keep = Keep(cache or default_cache_dir(), keep_bytes) if keep_bytes else None
    given_dtype = None if dtype is None else checked_dtype(dtype)
    vocab_size = None if vocab_size is None else checked_int("vocab_size", vocab_size, 1)
    options = OpenOptions(
        dtype=given_dtype,
        column=column,
        mask=checked_mask(mask),
        document_index=document_index if isinstance(document_index, str) else bool(document_index),
        cache_dir=cache,
        check_dtype=check_dtype,
        vocab_size=vocab_size,
    )
    highest_id = (vocab_size or 1 << 62) - 1
    eos_id = None if eos_id is None else checked_int("eos_id", eos_id, 0, highest_id)
    bos_id = None if bos_id is None else checked_int("bos_id", bos_id, 0, highest_id)

    async def open_it(session: Session) -> Corpus:
        sampler = Sampler(session)
        if isinstance(source, np.ndarray):
            shards = [_array_shard(source, options.dtype, split)]
        else:
            listing = Listing(session, storage_options, patience_s, keep)
            locations = _locations(source)
            found = list(zip(locations, await listing.match_all(locations), strict=True))
            matches = await for_each(lambda pair: _refined(listing, cache, *pair), found)
            files = select_files(matches, split)
            _check_count(len(files) // 4)  # Up to three sidecars each; refuse before reading any.
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(sampler.read_ahead, files)
                shards = await open_shards(files, Probe(listing, matches, options))
        if not document_index:
            shards = [replace(shard, documents=None) for shard in shards]
        corpus = _join(shards)
        eos, bos = _stored_ids(shards) if eos_id is None and bos_id is None else (eos_id, bos_id)
        size = vocab_size or _stored_vocab_size(shards)
        corpus = replace(corpus, eos_id=eos, bos_id=bos, vocab_size=size)
        if check_tokenizer:
            corpus = replace(corpus, tokenizers=_stored_tokenizers(shards))
            await in_thread(lambda: require_one_vocabulary(corpus.tokenizers))
        return await _sampled(replace(corpus, cache_dir=cache), sampler, options)

    return with_session(open_it)


def synthetic(num_tokens: int, *, vocab_size: int, seed: int = 0) -> Corpus:
    """Make a corpus of uniformly random tokens, computed when read, for tests and benchmarks."""
    num_tokens = checked_int("num_tokens", num_tokens, 1, MAX_TOKENS)
    vocab_size = checked_int("vocab_size", vocab_size, 1, 1 << 32)
    shard = SyntheticShard(
        url="<synthetic>",
        format="synthetic",
        dtype=np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.uint32),
        num_tokens=num_tokens,
        vocab_size=vocab_size,
        seed=checked_int("seed", seed, -(1 << 64), 1 << 64),
    )
    corpus = replace(_join([shard]), vocab_size=vocab_size)
    return with_session(lambda session: _sampled(corpus, Sampler(session), OpenOptions()))


def checked_mask(mask: object) -> tuple[str, ...] | Literal[False] | None:
    if mask is None or mask is False:
        return mask
    names = tuple(mask) if isinstance(mask, list | tuple) else (mask,)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"mask must be a column's name, a list of them, or False, not {mask!r}.")
    return names


def _locations(source: Location | Iterable[Location]) -> list[Location]:
    single = isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable)
    locations: list[Any] = [source] if single else [*source]  # type: ignore[misc]
    for location in locations:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(
                "source must be a path or URL, a list of those, or a NumPy array of tokens, not "
                f"{type(location).__name__}."
            )
    if not locations or "" in locations:
        raise DataError("The source is empty. Pass a file, folder, glob or URL.")
    if not single and not isinstance(source, Sequence):
        # A set or Path.glob() comes in an order that differs from machine to machine.
        locations.sort(key=lambda location: natural_key(os.fspath(location)))
    return locations


async def _refined(
    listing: Listing, cache_dir: Path | None, location: Location, match: Match
) -> Match:
    # Megatron's tools name a pair of files by their common prefix.
    if not match.files and match.kind != "glob":
        index = await listing.match(f"{os.fspath(location)}.idx")
        if index.kind == "file" and index.files:
            tokens = await listing.match(f"{os.fspath(location)}.bin")
            return tokens if tokens.files else index
    if match.store.is_local and match.kind != "file":
        is_cached = entry_pattern(cache_dir).match
        return replace(match, files=[file for file in match.files if not is_cached(file.path)])
    return match


def _stored_ids(shards: list[Shard]) -> tuple[int | None, int | None]:
    stored = {(shard.eos_id, shard.bos_id) for shard in shards if shard.num_tokens}
    return stored.pop() if len(stored) == 1 else (None, None)


def _stored_vocab_size(shards: list[Shard]) -> int | None:
    records = [getattr(shard, "tokenizer", None) for shard in shards if shard.num_tokens]
    return max(record["vocab_size"] for record in filter(None, records)) if all(records) else None


def _stored_tokenizers(shards: list[Shard]) -> tuple[tuple[str, Record], ...]:
    firsts: dict[int, tuple[str, Record]] = {}
    for shard in shards:
        if record := getattr(shard, "tokenizer", None):
            firsts.setdefault(id(record), (shard.url, record))  # A manifest's shards share one.
    return tuple(firsts.values())


def _array_shard(array: NDArray[Any], dtype: np.dtype[Any] | None, split: str | None) -> Shard:
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise ValueError(
            f"An array of tokens must hold integers in one dimension, not {array.dtype} in shape "
            f"{array.shape}. To join its rows, pass array.reshape(-1)."
        )
    if split is not None:
        raise ValueError("An array has no splits. Slice the corpus instead: corpus[:n].")
    dtype = dtype or array.dtype.newbyteorder("=")
    if len(array) and not np.can_cast(array.dtype, dtype):
        low, high = int(array.min()), int(array.max())
        if low < np.iinfo(dtype).min or high > np.iinfo(dtype).max:
            raise DataError(f"The array holds ids from {low} to {high}, which {dtype} cannot.")
    return ArrayShard(
        url="<array>", format="array", dtype=dtype, num_tokens=len(array), array=array
    )


def _check_count(num_shards: int) -> None:
    if num_shards > MAX_SHARDS:
        raise DataError(f"There are over {MAX_SHARDS:,} shards. Join them into larger ones.")


def _join(shards: list[Shard]) -> Corpus:
    _check_count(len(shards))
    num_tokens = sum(shard.num_tokens for shard in shards)
    if num_tokens == 0:
        where = shards[0].url if shards else "the source"
        raise DataError(f"The corpus has no tokens: {where} is empty. Check that it was written.")
    if num_tokens > MAX_TOKENS:
        raise DataError(f"The corpus has {num_tokens:,} tokens, over the limit of {MAX_TOKENS:,}.")
    dtype = common_dtype(shard.dtype for shard in shards)
    return Corpus(shards=tuple(shards), num_tokens=num_tokens, dtype=dtype)


async def _sampled(corpus: Corpus, sampler: Sampler, options: OpenOptions) -> Corpus:
    """Refuse a corpus whose sample shows it is being misread; otherwise give it a fingerprint."""
    for name, token_id in (("eos_id", corpus.eos_id), ("bos_id", corpus.bos_id)):
        if token_id is not None and token_id > np.iinfo(corpus.dtype).max:
            raise DataError(f"{name}={token_id} cannot occur in {corpus.dtype} tokens.")
    samples = await sampler.take(corpus)
    for start, sample in samples.items():
        shard, offset = corpus.origin(start)
        if shard.dtype_is_given:
            in_shard = sample[offset % 2 : shard.num_tokens - offset].astype(shard.dtype)
            check_sample(shard.url, in_shard, shard.num_tokens, options)
    # Mostly impossible ids mean a wrong dtype. A stray one fails only the batch that holds it.
    impossible = {start: corpus.impossible_ids(sample) for start, sample in samples.items()}
    if 2 * sum(map(len, impossible.values())) > sum(map(len, samples.values())):
        start, indices = next(item for item in impossible.items() if len(item[1]))
        raise corpus.impossible_id_error(start + int(indices[0]), int(samples[start][indices[0]]))
    return replace(corpus, fingerprint=fingerprint(corpus, samples.values()))
