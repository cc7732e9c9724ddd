"""The rows that Megatron's data arguments ask for, in each split."""

import json
import logging
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.utils import get_blend_from_list

from streamtok.corpus import Corpus, open_corpus
from streamtok.errors import DataError
from streamtok.mixing import mix
from streamtok.recipes.building import validation_rows
from streamtok.recipes.schema import read_recipe
from streamtok.rows import Rows, windows
from streamtok.storage import with_session

_log = logging.getLogger("streamtok")
_SPLITS = "train", "valid", "test"
_Blend: TypeAlias = tuple[list[str] | None, tuple[float, float] | None]
"""A split's weights and paths, and which part of each path's documents it has."""


def recipe_path(args: Any) -> str | None:
    words: list[str] = args.data_path or getattr(args, "train_data_path", None) or []
    return words[0] if len(words) == 1 and words[0].endswith((".yaml", ".yml")) else None


def rows_by_split(args: Any, open_options: dict[str, Any]) -> list[Rows | None]:
    """A recipe has no training rows here, as it makes a whole pipeline."""
    if not (recipe := recipe_path(args)):
        return [*_blended(args, _blends(args), open_options)]
    given = [(getattr(args, f"{split}_data_path", None), (0, 1)) for split in _SPLITS[1:]]
    _, valid, test = _blended(args, [(None, None), *given], open_options)
    if valid is None and getattr(args, "eval_iters", None):
        valid = validation_rows(read_recipe(recipe), open_options.get("storage_options"))
    return [None, valid, test]


def _blended(
    args: Any, blends: list[_Blend], open_options: dict[str, Any]
) -> Iterator[Rows | None]:
    opened = cache(partial(open_corpus, **open_options))
    for split, (words, part) in zip(_SPLITS, blends, strict=True):
        if not words or part is None:
            yield None
            continue
        paths, weights = get_blend_from_list(words)
        # Names decide a mixture's order, so they are not the paths, which may change.
        sources, shares = {}, {}
        for number, path in enumerate(paths):
            if weights and weights[number] == 0:
                continue
            start, stop = (_cut(opened(path), share) for share in part)
            if stop - start <= args.seq_length:
                if split == "train":
                    raise DataError(f"The train split of {path} fills no row. Leave it out.")
                _log.warning("%s is left out of the %s split: it fills no row.", path, split)
                continue
            sources[str(number)] = rows = windows(opened(path)[start:stop], args.seq_length)
            shares[str(number)] = weights[number] if weights else len(rows)
        if sources or split == "train":
            yield sources["0"] if len(paths) == 1 and sources else mix(sources, shares)
        elif split == "valid" and getattr(args, "eval_iters", None):
            raise DataError("The valid split fills no row. Enlarge it, or pass --eval-iters 0.")
        else:
            yield None


def _blends(args: Any) -> list[_Blend]:
    words = args.data_path
    if file := getattr(args, "data_args_path", None):
        words = Path(file).read_text().split()
    if words:
        if args.split is None:
            raise ValueError("--data-path needs a --split, such as 99,1,0.")
        parts = convert_split_vector_to_split_matrix(parse_and_normalize_split(args.split))
        return [(words, part) for part in parts]
    given = {split: getattr(args, f"{split}_data_path", None) for split in _SPLITS}
    if file := getattr(args, "per_split_data_args_path", None):
        given = json.loads(Path(file).read_text())
    listed = [given.get(split) for split in _SPLITS]
    if not any(listed):
        raise ValueError("There is no data. Pass --data-path, or --train-data-path.")
    return [(blend.split() if isinstance(blend, str) else blend, (0, 1)) for blend in listed]


def _cut(corpus: Corpus, share: float) -> int:
    """Cut between documents, where Megatron does. With no index, cut between tokens."""
    if corpus.num_documents is None:
        return round(share * corpus.num_tokens)
    return _document_start(corpus, round(share * corpus.num_documents))


def _document_start(corpus: Corpus, number: int) -> int:
    """Read one entry of one index, since every rank does this at every start."""
    for shard, shard_start in zip(corpus.shards, corpus.shard_starts, strict=False):
        assert shard.documents is not None
        if 0 < number <= shard.documents.num_documents:
            ends = with_session(partial(shard.documents.ends, first=number - 1, stop=number))
            return shard_start + int(ends[0])
        number -= shard.documents.num_documents
    return 0
