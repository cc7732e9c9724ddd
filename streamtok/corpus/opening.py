"""Opens a corpus: finds its files, learns their format, and checks a sample of their tokens."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamtok.cache import default_cache_dir, entry_pattern
from streamtok.concurrency import for_each
from streamtok.corpus import files as rule
from streamtok.corpus.corpus import Corpus
from streamtok.corpus.fingerprint import fingerprint, take_samples
from streamtok.corpus.vocabulary import require_one_vocabulary
from streamtok.errors import DataError, name_some
from streamtok.formats import OpenOptions, Probe, Shard, open_shards
from streamtok.formats.layout import MANIFEST_SUFFIX, SHARD_FILE
from streamtok.formats.raw import check_sample, checked_dtype
from streamtok.formats.shard import Computed, random_tokens, tokens_from_array
from streamtok.limits import MAX_SHARDS, MAX_TOKENS, checked_int
from streamtok.space.tokens import common_dtype
from streamtok.storage import File, Listing, Match, Session, Store, with_session
from streamtok.storage.files import DEFAULT_PATIENCE_S, Keep
from streamtok.storage.listing import in_order, shared_listings

Location: TypeAlias = str | os.PathLike[str]

_NEVER_TOKENS = re.compile(
    r"\.(md|rst|txt|html|pdf|jsonl?|[ct]sv|pkl|pickle|model|vocab|tiktoken|jinja)$"
    r"|\.(txt|jsonl?)\.(gz|zstd?|bz2|xz)$"
    # Megatron and GPT-NeoX keep their shuffled orders beside the data, as arrays of integers.
    r"|(_(doc|sample|shuffle)_idx|-(document|sample|shuffle|dataset|dataset_sample)_index)\.npy$",
    re.IGNORECASE,
)
_STRAYS = [rule.NEVER_DATA, _NEVER_TOKENS]
_LISTED_BY_AN_INDEX = ("streamtok", "mds", "litdata")
_TABLES = ("parquet", "arrow")


def open_corpus(
    source: Location | Iterable[Location] | NDArray[Any],
    *,
    dtype: DTypeLike | None = None,
    split: str | None = None,
    splits: rule.Splits | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    pad_id: int | None = None,
    vocab_size: int | None = None,
    column: str | None = None,
    mask: str | Sequence[str] | Literal[False] | None = None,
    document_index: bool | str = True,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: Location | None = None,
    keep_bytes: float = 0,
    patience_s: float = DEFAULT_PATIENCE_S,
    check_dtype: bool = True,
    check_files: bool = True,
    check_tokenizer: bool = True,
) -> Corpus:
    """Open token files where they lie. Only their headers and a small sample are read.

    Args:
        source: A file, folder, glob or fsspec URL, a list of those, or a NumPy array of tokens.
            The files of a folder or glob are joined in natural order (`train_2` before
            `train_10`), and the entries of a list in the order given.
        dtype: The stored type, for files that do not record it: uint8, uint16, uint32, int32 or
            int64. Files that do record it must agree.
        split: Take only the files of this split, such as `"train"` or `"val"`. Any other word
            takes the files that have it in their name or subfolder.
        splits: The files of each split, where their names leave it open, as in
            `{"test": "*_test.*"}`. An empty dict says that nothing is held out.
        eos_id: The id that ends a document. By default the one that `write` was given, if any.
        bos_id: The id that starts a document.
        pad_id: The id that fills out rows of one length, where no mask says so. It gets no loss.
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
        check_dtype: Whether to refuse headerless files that look wider or narrower than `dtype`.
        check_files: Whether to refuse a folder or pattern that seems to lack a shard, or to hold
            something that is not one. `False` takes it as a list of its files.
        check_tokenizer: Whether to refuse to join or mix this corpus with tokens whose recorded
            tokenizer gives the ids other meanings.
    """
    if not isinstance(patience_s, int | float) or not patience_s > 0:
        raise ValueError(f"patience_s must be a positive number of seconds, not {patience_s!r}.")
    for name, text in {"split": split, "column": column}.items():
        if text is not None and not (isinstance(text, str) and text):
            raise ValueError(f"{name} must be a name, not {text!r}.")
    cache = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
    keep_bytes = checked_int("keep_bytes", int(keep_bytes), 0)
    keep = Keep(cache or default_cache_dir(), keep_bytes) if keep_bytes else None
    vocab_size = None if vocab_size is None else checked_int("vocab_size", vocab_size, 1)
    eos_id, bos_id, pad_id = (
        None if given is None else checked_int(name, given, 0, (vocab_size or 1 << 62) - 1)
        for name, given in {"eos_id": eos_id, "bos_id": bos_id, "pad_id": pad_id}.items()
    )
    splits = rule.checked_splits(splits)
    options = OpenOptions(
        dtype=None if dtype is None else checked_dtype(dtype),
        column=column,
        mask=checked_mask(mask),
        document_index=document_index if isinstance(document_index, str) else bool(document_index),
        cache_dir=cache,
        check_dtype=check_dtype,
        check_files=check_files,
        vocab_size=vocab_size,
        pad_id=pad_id,
        eos_id=eos_id,
        bos_id=bos_id,
    )
    shared = shared_listings.get()

    async def open_it(session: Session) -> Corpus:
        if isinstance(source, np.ndarray):
            shards = [_array_shard(source, options.dtype, split or splits)]
        else:
            listing = Listing(session, storage_options, patience_s, keep, shared)
            locations = _locations(source)
            found = zip(locations, await listing.match_all([*locations]), strict=True)
            matches = await for_each(lambda pair: _refined(listing, cache, *pair), found)
            shards = await _open_files(Probe(listing, matches, options), split, splits)
        if not document_index:  # Columns go with the stored documents, and not with any others.
            shards = [replace(shard, documents=None, columns={}) for shard in shards]
        corpus = await _joined(shards, options, session)
        if not check_tokenizer:
            return replace(corpus, tokenizers=())
        require_one_vocabulary(corpus.tokenizers)
        return corpus

    return with_session(open_it)


def synthetic(num_tokens: int, *, vocab_size: int, seed: int = 0) -> Corpus:
    """Make a corpus of uniformly random tokens, computed when read, for tests and benchmarks."""
    num_tokens = checked_int("num_tokens", num_tokens, 1, MAX_TOKENS)
    vocab_size = checked_int("vocab_size", vocab_size, 1, 1 << 32)
    seed = checked_int("seed", seed, -(1 << 64), 1 << 64)
    shard = Shard(
        url="<synthetic>",
        format="synthetic",
        dtype=np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.uint32),
        num_tokens=num_tokens,
        tokens=Computed(partial(random_tokens, seed, vocab_size)),
    )
    return with_session(partial(_joined, [shard], OpenOptions(vocab_size=vocab_size)))


def checked_mask(mask: object) -> tuple[str, ...] | Literal[False] | None:
    if mask is None or mask is False:
        return mask
    names = tuple(mask) if isinstance(mask, list | tuple) else (mask,)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"mask must be a column's name, a list of them, or False, not {mask!r}.")
    return names


def _locations(source: Location | Iterable[Location]) -> list[str]:
    paths = [source] if isinstance(source, str | os.PathLike) else [*source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError("source must be a path or URL, a list of those, or a NumPy array.")
    if not paths or "" in paths:
        raise DataError("The source is empty. Pass a file, folder, glob or URL.")
    return [os.fspath(path) for path in paths] if isinstance(source, Sequence) else in_order(paths)


async def _refined(listing: Listing, cache_dir: Path | None, location: str, match: Match) -> Match:
    # Megatron names a pair of files by their common prefix, and keeps a cache in a folder so named.
    if match.kind != "glob" and not rule.without_strays(match, _STRAYS)[0].files:
        index = await listing.match(f"{location}.idx")
        if index.kind == "file" and index.files:
            tokens = await listing.match(f"{location}.bin")
            return tokens if tokens.files else index
    if match.store.is_local and match.kind != "file":
        is_cached = entry_pattern(cache_dir).match
        return replace(match, files=[file for file in match.files if not is_cached(file.path)])
    return match


async def _open_files(probe: Probe, split: str | None, splits: rule.Splits | None) -> list[Shard]:
    """Choose the files that belong. Sidecars stay in, for the formats to claim."""
    matches = [*map(_without_strays, probe.matches)]
    if split is not None or splits or probe.options.check_files:
        recorded = await _recorded_splits(matches, probe)
        matches = rule.files_of_split(matches, split, splits, recorded)
    files = [file for match in matches for file in match.files]
    rule.refuse_repeats(files)
    for match in matches:
        rule.refuse_unfinished(match)
    shards = await open_shards(files, probe)
    by_url = {shard.url: shard for shard in shards}
    for match in matches:
        if probe.options.check_files and match.kind != "file":
            _check_belonging(match, {f: by_url[f.url] for f in match.files if f.url in by_url})
    return shards


def _without_strays(match: Match) -> Match:
    kept, strays = rule.without_strays(match, _STRAYS)
    if not kept.files:
        advice = "Check the path, and that the data can be seen from this machine"
        if names := [match.relative(file) for file in strays]:
            advice = f"There is only {name_some(names)}. To read that, name it or its suffix"
        raise DataError(f"No file matches {match.url}. {advice}.")
    return kept


async def _recorded_splits(matches: list[Match], probe: Probe) -> dict[File, str]:
    """Names that `tokenize` wrote together are splits, even those such as `extra`."""
    parsed = ((file, SHARD_FILE.fullmatch(file.name)) for match in matches for file in match.files)
    keys = {file: (file.store, file.folder, parts["name"]) for file, parts in parsed if parts}
    split_of = {}

    async def read_manifest(key: tuple[Store, str, str]) -> None:
        store, folder, name = key
        file = (await probe.listing.folder(store, folder) or {}).get(name + MANIFEST_SUFFIX)
        # A job's first split lists the others. It is the one for training, if there is one.
        if file and (others := (await probe.written(file)).companions):
            split_of[key] = name if rule.splits_in(name) else "train"
            split_of.update({(store, folder, other): other for other in others})

    unclear = {key[:2] for key in keys.values() if rule.splits_in(key[2]) != {key[2]}}
    await for_each(read_manifest, dict.fromkeys(key for key in keys.values() if key[:2] in unclear))
    return {file: rule.split_called(split_of[key]) for file, key in keys.items() if key in split_of}


def _check_belonging(match: Match, found: dict[File, Shard]) -> None:
    """Ask what names leave open, now that the formats have told shards from sidecars."""
    filled = [file for file, shard in found.items() if shard.num_tokens]
    rule.refuse_doubles(filled)
    rule.refuse_strangers(filled, rule.OTHER_NAME)
    arrays = [file for file in filled if found[file].format not in _TABLES]
    bare = {file for file in arrays if found[file].documents is None}
    rule.refuse_strangers(arrays, rule.OTHER_ENDING, bare)
    # Where an index lists the shards, it says whether they are all there.
    loose = [file for file, shard in found.items() if shard.format not in _LISTED_BY_AN_INDEX]
    rule.refuse_holes(match, loose, {f for f in loose if not f.size and found[f].dtype_is_given})


def _array_shard(array: NDArray[Any], dtype: np.dtype[Any] | None, split: object) -> Shard:
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise ValueError(
            f"Pass integers in one dimension, not {array.dtype} of {array.shape}. To join its "
            "rows, pass array.reshape(-1)."
        )
    if split:
        raise ValueError("An array has no splits. Slice the corpus instead: corpus[:n].")
    dtype = dtype or array.dtype.newbyteorder("=")
    if len(array) and not np.can_cast(array.dtype, dtype):
        low, high = int(array.min()), int(array.max())
        if low < np.iinfo(dtype).min or high > np.iinfo(dtype).max:
            raise DataError(f"The array holds ids from {low} to {high}, which {dtype} cannot.")
    tokens = Computed(partial(tokens_from_array, array))
    return Shard(url="<array>", format="array", dtype=dtype, num_tokens=len(array), tokens=tokens)


async def _joined(shards: list[Shard], options: OpenOptions, session: Session) -> Corpus:
    """Join shards. What the options leave open, they may record."""
    filled = [shard for shard in shards if shard.num_tokens]
    num_tokens = sum(shard.num_tokens for shard in filled)
    if not filled:
        where = shards[0].url if shards else "the source"
        raise DataError(f"The corpus has no tokens: {where} is empty. Check that it was written.")
    if num_tokens > MAX_TOKENS or len(shards) > MAX_SHARDS:
        raise DataError(f"A corpus has at most {MAX_TOKENS:,} tokens in {MAX_SHARDS:,} shards.")
    separators = options.eos_id, options.bos_id
    if separators == (None, None) and len({(s.eos_id, s.bos_id) for s in filled}) == 1:
        separators = filled[0].eos_id, filled[0].bos_id
    # A manifest's shards share one record.
    tokenizers = {id(s.tokenizer): (s.url, s.tokenizer) for s in shards if s.tokenizer}
    sizes = [shard.tokenizer["vocab_size"] for shard in filled if shard.tokenizer]
    corpus = Corpus(
        shards=tuple(shards),
        num_tokens=num_tokens,
        dtype=common_dtype(shard.dtype for shard in shards),
        eos_id=separators[0],
        bos_id=separators[1],
        vocab_size=options.vocab_size or (max(sizes) if len(sizes) == len(filled) else None),
        cache_dir=options.cache_dir,
        tokenizers=tuple(tokenizers.values()),
    )
    samples = await take_samples(corpus, session)
    _refuse_misreading(corpus, samples, options)
    return replace(corpus, fingerprint=fingerprint(corpus, samples.values()))


def _refuse_misreading(
    corpus: Corpus, samples: dict[int, NDArray[Any]], options: OpenOptions
) -> None:
    for name, token_id in (("eos_id", corpus.eos_id), ("bos_id", corpus.bos_id)):
        if token_id is not None and token_id > np.iinfo(corpus.dtype).max:
            raise DataError(f"{name}={token_id} cannot occur in {corpus.dtype} tokens.")
    for start, sample in samples.items():
        shard, offset = corpus.origin(start)
        if shard.dtype_is_given or shard.format == "litdata":  # Its items may be of any dtype.
            in_shard = sample[offset % 2 : shard.num_tokens - offset].astype(shard.dtype)
            check_sample(shard.url, in_shard, shard.num_tokens, options)
    # Mostly impossible ids mean a wrong dtype. A stray one fails only the batch that holds it.
    impossible = [(start, at) for start in samples for at in corpus.impossible_ids(samples[start])]
    if 2 * len(impossible) > sum(map(len, samples.values())):
        start, at = impossible[0]
        raise corpus.impossible_id_error(start + int(at), int(samples[start][at]))
