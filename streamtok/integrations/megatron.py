"""Train, validation and test iterators for Megatron-LM's `--dataloader-type external`.

Megatron's checkpoint counts the samples consumed, and the order is a function of that count, so
nothing else needs saving.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.utils import get_blend_from_list
from torch import Tensor

from streamtok.batch import Batch
from streamtok.corpus import Corpus, open_corpus
from streamtok.errors import DataError
from streamtok.integrations import cursor
from streamtok.mixing import mix
from streamtok.pipeline import Pipeline
from streamtok.rows import Rows, windows
from streamtok.storage import with_session

__all__ = ["datasets_provider", "iterators"]

_Batches: TypeAlias = Iterator[dict[str, Tensor]]
_SPLITS = "train", "valid", "test"
# Each of these asks for samples, or for a way to count them, that is not made here.
_UNSUPPORTED = (
    "mock_data",
    "sft",
    "fim_data",
    "full_validation",
    "multiple_validation_sets",
    "phase_transition_iterations",
    "hybrid_context_parallel",
)


def datasets_provider(num_samples: object, vp_stage: int | None = None) -> list[_Batches | None]:
    """Pass this to Megatron's `pretrain`, in place of `train_valid_test_datasets_provider`."""
    from megatron.training import get_args, get_tokenizer  # Not part of megatron-core.

    return iterators(get_args(), get_tokenizer())


datasets_provider.is_distributed = True  # type: ignore[attr-defined]


def iterators(args: Any, tokenizer: Any, **open_options: Any) -> list[_Batches | None]:
    """Return endless train, validation and test iterators, or None for a split with no data.

    Each starts after the samples that `args` says were consumed, and reads nothing until asked.

    Args:
        args: Megatron's arguments, after it has loaded its checkpoint.
        tokenizer: Megatron's tokenizer, for its `eod` and `pad` ids.
        open_options: Arguments for `open_corpus`, such as `storage_options`.
    """
    if args.dataloader_type != "external":
        raise ValueError("streamtok makes whole batches. Pass --dataloader-type external.")
    for name in _UNSUPPORTED:
        if getattr(args, name, None):
            raise ValueError(
                f"streamtok's iterators cannot do what --{name.replace('_', '-')} asks. Leave it "
                "out, or use Megatron's own data loader."
            )
    convert = partial(
        _as_megatron_batch, args=args, tokenizer=tokenizer, pad_id=_pad(args, tokenizer)
    )
    validated = 0 if getattr(args, "skip_train", False) else args.consumed_valid_samples
    evaluation_size = getattr(args, "eval_micro_batch_size", None) or args.micro_batch_size
    made: list[_Batches | None] = []
    for rows, consumed, batch_size in zip(
        _rows_by_split(args, open_options),
        (args.consumed_train_samples, validated, 0),
        (args.micro_batch_size, evaluation_size, evaluation_size),
        strict=True,
    ):
        if rows is None:
            made.append(None)
            continue
        pipeline = Pipeline(
            rows,
            batch_size,
            seed=args.seed,
            repeat=True,
            rank=parallel_state.get_data_parallel_rank(),
            world_size=parallel_state.get_data_parallel_world_size(),
        )
        # A ramp regroups the same batches, so it changes only how the steps are numbered.
        step_batches = getattr(args, "global_batch_size", 0) // pipeline.global_batch_size
        cursor.adopt(pipeline, accumulation=max(1, step_batches))
        pipeline.seek(position=consumed)
        made.append(map(convert, pipeline))
    return made


def _rows_by_split(args: Any, open_options: dict[str, Any]) -> Iterator[Rows | None]:
    opened: dict[str, Corpus] = {}
    for split, (words, part) in zip(_SPLITS, _blends(args), strict=True):
        if not words or part is None:
            yield None
            continue
        paths, weights = get_blend_from_list(words)
        # Names decide a mixture's order, so they are not the paths, which may change.
        sources, shares = {}, {}
        for number, path in enumerate(paths):
            if weights and weights[number] == 0:
                continue
            try:
                if path not in opened:
                    opened[path] = open_corpus(path, **open_options)
                rows = windows(_part_of(opened[path], *part), args.seq_length)
            except DataError as error:
                error.add_note(f"In the {split} split of {path}.")
                raise
            sources[str(number)] = rows
            shares[str(number)] = weights[number] if weights else len(rows)
        yield sources["0"] if len(paths) == 1 and sources else mix(sources, shares)


def _blends(args: Any) -> list[tuple[list[str] | None, tuple[float, float] | None]]:
    """Return each split's weights and paths, and which part of each path's documents it has."""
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


def _part_of(corpus: Corpus, start: float, stop: float) -> Corpus:
    """Cut between documents, where Megatron does. With no index, cut between tokens."""
    count = corpus.num_documents
    if count is None:
        return corpus[round(start * corpus.num_tokens) : round(stop * corpus.num_tokens)]
    first, last = (_document_start(corpus, round(share * count)) for share in (start, stop))
    return corpus[first:last]


def _document_start(corpus: Corpus, number: int) -> int:
    """Read one entry of one index, since every rank does this at every start."""
    for shard, shard_start in zip(corpus.shards, corpus.shard_starts, strict=False):
        assert shard.documents is not None
        if 0 < number <= shard.documents.num_documents:
            ends = with_session(partial(shard.documents.ends, first=number - 1, stop=number))
            return shard_start + int(ends[0])
        number -= shard.documents.num_documents
    return 0


def _pad(args: Any, tokenizer: Any) -> int | None:
    """Return the id that Megatron leaves out of the loss: the pad, unless it has another use."""

    def known(name: str) -> Any:
        with suppress(AttributeError, NotImplementedError):
            return getattr(tokenizer, name)

    special = [
        token for key, token in (known("special_tokens_dict") or {}).items() if key != "pad_token"
    ]
    is_ambiguous = known("pad") in (*special, known("eos"), known("eod"))
    is_allowed = getattr(args, "allow_ambiguous_pad_tokens", False)
    return known("pad") if is_allowed or not is_ambiguous else None


def _as_megatron_batch(
    batch: Batch, args: Any, tokenizer: Any, pad_id: int | None
) -> dict[str, Tensor]:
    tokens, labels = batch["inputs"], batch["targets"]
    counts = batch.get("loss_mask", torch.ones_like(tokens, dtype=torch.bool))
    columns = torch.arange(tokens.shape[1]).expand_as(tokens)
    starts = torch.zeros_like(tokens)  # For each token, where its document starts in the row.
    if args.eod_mask_loss or args.reset_position_ids or args.reset_attention_mask:
        is_end = tokens == tokenizer.eod
        starts[:, 1:] = ((columns + 1) * is_end).cummax(1).values[:, :-1]
        counts = counts & ~is_end if args.eod_mask_loss else counts
    if pad_id is not None:
        counts = counts & (labels != pad_id)
        tokens, labels = tokens * (tokens != pad_id), labels * (labels != pad_id)
    converted = {
        "tokens": tokens,
        "labels": labels,
        "loss_mask": counts.float(),
        "position_ids": columns - starts if args.reset_position_ids else columns.contiguous(),
    }
    if args.create_attention_mask_in_dataloader:
        queries, keys = columns[:, None, :, None], columns[:, None, None, :]
        is_hidden = keys > queries
        if args.reset_attention_mask:
            is_hidden |= keys < starts[:, None, :, None]
        converted["attention_mask"] = is_hidden
    return converted
