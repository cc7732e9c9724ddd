"""Train, validation and test iterators for Megatron-LM's `--dataloader-type external`."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from megatron.core import parallel_state
from megatron.core.datasets import blended_megatron_dataset_config as splitting
from megatron.core.datasets.utils import get_blend_from_list
from torch import Tensor
from torch.nn import functional as F

from streamtok.batch import Batch
from streamtok.corpus import Corpus, open_corpus
from streamtok.errors import CheckpointError, DataError
from streamtok.integrations import recipes
from streamtok.mixing import mix
from streamtok.pipeline import Pipeline, state
from streamtok.recipes.building import validation_rows
from streamtok.recipes.schema import read_recipe
from streamtok.rows import Rows, windows
from streamtok.storage import with_session

__all__ = ["datasets_provider", "iterators"]

_log = logging.getLogger("streamtok")
_SPLITS = "train", "valid", "test"
_PER_TOKEN = "inputs", "targets", "loss_mask", "segment_ids"
_Blend: TypeAlias = tuple[list[str] | None, tuple[float, float] | None]
"""A split's weights and paths, and which part of each path's documents it has."""
_Batches: TypeAlias = Iterator[dict[str, Tensor]]
# Each of these asks for samples, or for a way to count them, that is not made here.
_UNSUPPORTED = (
    "mock_data",
    "sft",
    "fim_data",
    "full_validation",
    "multiple_validation_sets",
    "phase_transition_iterations",
    "hybrid_context_parallel",
    "dynamic_context_parallel",
    "dataloader_inter_document_masking",
    "use_varlen_dataset",
    "sequence_packing_scheduler",
)


def datasets_provider(num_samples: object, vp_stage: int | None = None) -> list[_Batches | None]:
    """Pass this to Megatron's `pretrain`, in place of `train_valid_test_datasets_provider`."""
    from megatron.training import get_args  # Not part of megatron-core 0.16.

    return iterators(get_args())


datasets_provider.is_distributed = True  # type: ignore[attr-defined]


def iterators(
    args: Any,
    tokenizer: Any = None,
    *,
    first_sample: int = 0,
    forget_muted: bool = False,
    **open_options: Any,
) -> list[_Batches | None]:
    """Return train, validation and test iterators, or None for a split with no data.

    Each starts after the samples that Megatron has consumed, and reads nothing until asked.

    Args:
        args: Megatron's arguments, after it has loaded its checkpoint.
        tokenizer: Gives the `eod` and `pad` ids. By default, the one that `pretrain_gpt.py` uses.
        first_sample: For a run that goes over to other data: the samples consumed by then. The
            new data begins there, at its first row.
        forget_muted: Go on although the recipe mutes fewer documents than the checkpoint did.
        open_options: Arguments for `open_corpus`, such as `storage_options`. A recipe takes only
            that one.

    Raises:
        CheckpointError: If Megatron's checkpoint was trained on other data.
    """
    if args.dataloader_type != "external":
        raise ValueError("streamtok makes whole batches. Pass --dataloader-type external.")
    for name in _UNSUPPORTED:
        if getattr(args, name, None):
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} needs Megatron's own data loader. Use that, or leave it out.")
    tokenizer = _tokenizer(args) if tokenizer is None else tokenizer
    convert = partial(_converted, args, tokenizer, _ignored_pad(args, tokenizer))
    ranks: dict[str, Any] = {
        "rank": parallel_state.get_data_parallel_rank(),
        "world_size": parallel_state.get_data_parallel_world_size(),
    }
    endless: Callable[..., Pipeline] = partial(Pipeline, seed=args.seed, repeat=True, **ranks)
    # From 0.21 on a train state counts the consumed samples, and before that, `args`.
    get_train_state = getattr(sys.modules.get("megatron.training"), "get_train_state", lambda: None)
    counts, step_rows = get_train_state() or args, _step_rows(args, ranks["world_size"])
    recipe, train = _recipe_path(args), None
    train_rows, valid_rows, test_rows = _blended(args, open_options)
    if recipe:
        sizes = args.micro_batch_size, args.seq_length, step_rows
        options = {"forget_muted": forget_muted, **ranks, **open_options}
        train = recipes.recipe_pipeline(recipe, *sizes, **options)
        if train.rows.layout.has_segments and not args.reset_attention_mask:
            _log.warning("Without --reset-attention-mask, the documents in a row see each other.")
        if valid_rows is None and getattr(args, "eval_iters", None):
            valid_rows = validation_rows(read_recipe(recipe), open_options.get("storage_options"))
    elif train_rows is not None:
        train = endless(train_rows, args.micro_batch_size, global_batch_size=step_rows)
    if train is not None:
        _go_on(train, args, counts.consumed_train_samples, first_sample)

    def evaluating(rows: Rows | None, consumed: int) -> Pipeline | None:
        if rows is None:
            return None
        size = getattr(args, "eval_micro_batch_size", None) or args.micro_batch_size
        pipeline = endless(rows, size)
        pipeline.seek(position=consumed)
        return pipeline

    validated = 0 if getattr(args, "skip_train", False) else counts.consumed_valid_samples
    pipelines = train, evaluating(valid_rows, validated), evaluating(test_rows, 0)
    return [None if pipeline is None else map(convert, pipeline) for pipeline in pipelines]


def _step_rows(args: Any, world_size: int) -> int | None:
    """Return the rows in each of Megatron's steps, or None if that ramps up."""
    if getattr(args, "rampup_batch_size", None) or getattr(args, "step_batch_size_schedule", None):
        return None
    size: int = getattr(args, "global_batch_size", 0)
    # As --decrease-batch-size-if-needed does. Without that, nothing is left over.
    return size - size % (args.micro_batch_size * world_size) or None


def _tokenizer(args: Any) -> Any:
    # On 0.16, get_tokenizer() is a legacy one, whose ids may not be those in the data.
    if not getattr(args, "legacy_tokenizer", True):
        from megatron.core.tokenizers.text.utils.build_tokenizer import build_tokenizer

        return build_tokenizer(args)
    from megatron.training import get_tokenizer

    return get_tokenizer()


def _recipe_path(args: Any) -> str | None:
    words: list[str] = args.data_path or getattr(args, "train_data_path", None) or []
    return words[0] if len(words) == 1 and words[0].endswith((".yaml", ".yml")) else None


def _blended(args: Any, open_options: dict[str, Any]) -> Iterator[Rows | None]:
    opened = cache(partial(open_corpus, **open_options))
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
    given = {split: getattr(args, f"{split}_data_path", None) for split in _SPLITS}
    if _recipe_path(args):  # It makes a whole pipeline, and so gives no training rows here.
        return [(None, None), (given["valid"], (0, 1)), (given["test"], (0, 1))]
    if file := getattr(args, "data_args_path", None):
        words = Path(file).read_text().split()
    if words:
        if args.split is None:
            raise ValueError("--data-path needs a --split, such as 99,1,0.")
        shares = splitting.parse_and_normalize_split(args.split)
        return [(words, part) for part in splitting.convert_split_vector_to_split_matrix(shares)]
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
    number = round(share * corpus.num_documents)
    # Read one entry of one index, since every rank does this at every start.
    for shard, shard_start in zip(corpus.shards, corpus.shard_starts, strict=False):
        assert shard.documents is not None
        if 0 < number <= shard.documents.num_documents:
            ends = with_session(partial(shard.documents.ends, first=number - 1, stop=number))
            return shard_start + int(ends[0])
        number -= shard.documents.num_documents
    return 0


def _converted(args: Any, tokenizer: Any, pad_id: int | None, batch: Batch) -> dict[str, Tensor]:
    """Add the masks and positions that Megatron's `GPTDataset` would give these rows."""
    if missing := args.seq_length - batch["inputs"].shape[1]:  # Megatron's shapes are fixed.
        batch = {key: F.pad(batch[key], (0, missing)) for key in _PER_TOKEN if key in batch}
    tokens, labels = batch["inputs"], batch["targets"]
    counts = batch.get("loss_mask", torch.ones_like(tokens, dtype=torch.bool))
    columns = torch.arange(tokens.shape[1]).expand_as(tokens)
    starts = torch.zeros_like(tokens)  # For each token, where its document starts in the row.
    if args.eod_mask_loss or args.reset_position_ids or args.reset_attention_mask:
        is_end = tokens == tokenizer.eod
        counts = counts & ~is_end if args.eod_mask_loss else counts
        if "segment_ids" in batch:  # A packed document has no end token among the inputs.
            is_end[:, :-1] = batch["segment_ids"].diff() != 0
        starts[:, 1:] = ((columns + 1) * is_end).cummax(1).values[:, :-1]
    if pad_id is not None:
        counts = counts & (labels != pad_id)
        tokens, labels = tokens * (tokens != pad_id), labels * (labels != pad_id)
    result = {
        "tokens": tokens,
        "labels": labels,
        "loss_mask": counts.float(),
        "position_ids": columns - starts if args.reset_position_ids else columns.contiguous(),
    }
    if args.create_attention_mask_in_dataloader:
        is_hidden = _causal_mask(*tokens.shape)
        if args.reset_attention_mask:
            is_hidden = is_hidden | (columns[:, None, None, :] < starts[:, None, :, None])
        result["attention_mask"] = is_hidden
    return result


@lru_cache(maxsize=2)  # Evaluation may have a batch size of its own.
def _causal_mask(batch_size: int, length: int) -> Tensor:
    shape = batch_size, 1, length, length
    return torch.ones(shape, dtype=torch.bool, pin_memory=torch.cuda.is_available()).triu_(1)


def _ignored_pad(args: Any, tokenizer: Any) -> int | None:
    """Return the id that Megatron leaves out of the loss: the pad, unless it has another use."""

    def known(name: str) -> Any:
        with suppress(AttributeError, NotImplementedError):
            return getattr(tokenizer, name)

    special = known("special_tokens_dict") or {}
    others = [token for key, token in special.items() if key != "pad_token"]
    is_ambiguous = known("pad") in (*others, known("eos"), known("eod"))
    is_allowed = getattr(args, "allow_ambiguous_pad_tokens", False)
    return known("pad") if is_allowed or not is_ambiguous else None


def _go_on(pipeline: Pipeline, args: Any, consumed: int, first_sample: int) -> None:
    """Resume from Megatron's checkpoint, which counts samples and holds the job's arguments.

    Each job adds the pipeline's state at its start to those arguments. With the samples consumed
    since, that gives the state at any of its checkpoints.
    """
    if consumed < first_sample:
        raise CheckpointError(
            f"Only {consumed:,} samples are consumed. Load the checkpoint at {first_sample=:,}."
        )
    start = _start_of_loaded_job(args) if consumed > first_sample else None
    start = start or {"consumed": first_sample, "state": pipeline.state_dict()}
    saved = state.decode(start["state"])
    position = saved.timeline.advanced(saved.position, consumed - start["consumed"])
    timeline, step = saved.timeline.starting_at(position)
    try:
        pipeline.load_state_dict(state.encode(replace(saved, timeline=timeline, step=step)))
    except CheckpointError as error:
        error.add_note(
            f"Megatron's checkpoint in {args.load} had another blend, --split, --seed, "
            "--seq-length or recipe. To go over to the new data on purpose, call "
            f"iterators(args, first_sample={consumed}) in this and every later job."
        )
        raise
    args.streamtok_start = {"consumed": consumed, "state": pipeline.state_dict()}


def _start_of_loaded_job(args: Any) -> dict[str, Any] | None:
    # Only the manager that pretrain holds can read a checkpoint that is local to its nodes.
    is_local = getattr(args, "non_persistent_ckpt_type", None) == "local"
    if is_local or not getattr(args, "load", None):
        return None
    from megatron.training.checkpointing import load_args_from_checkpoint

    loaded = load_args_from_checkpoint(copy(args))  # It changes the arguments that it is given.
    return getattr(loaded[1], "streamtok_start", None) if isinstance(loaded, tuple) else None
