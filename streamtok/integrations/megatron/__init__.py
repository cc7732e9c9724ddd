"""Train, validation and test iterators for Megatron-LM's `--dataloader-type external`."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

from megatron.core import parallel_state
from torch import Tensor

from streamtok.integrations import cursor
from streamtok.integrations.megatron import batches, blends, resuming
from streamtok.integrations.recipes import recipe_pipeline
from streamtok.pipeline import Pipeline
from streamtok.rows import Rows

__all__ = ["datasets_provider", "iterators"]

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
            raise ValueError(
                f"streamtok's iterators cannot do what --{name.replace('_', '-')} asks. Leave it "
                "out, or use Megatron's own data loader."
            )
    tokenizer = _tokenizer(args) if tokenizer is None else tokenizer
    convert = partial(batches.converted, args, tokenizer, batches.ignored_pad(args, tokenizer))
    ranks: dict[str, Any] = {
        "rank": parallel_state.get_data_parallel_rank(),
        "world_size": parallel_state.get_data_parallel_world_size(),
    }
    counts = _counts(args)
    train_rows, valid_rows, test_rows = blends.rows_by_split(args, open_options)

    def endless(rows: Rows, batch_size: int) -> Pipeline:
        return Pipeline(rows, batch_size, seed=args.seed, repeat=True, **ranks)

    def evaluating(rows: Rows | None, consumed: int) -> Pipeline | None:
        if rows is None:
            return None
        size = getattr(args, "eval_micro_batch_size", None) or args.micro_batch_size
        pipeline = endless(rows, size)
        pipeline.seek(position=consumed)
        return pipeline

    train, step_rows = None, _step_rows(args, ranks["world_size"])
    if recipe := blends.recipe_path(args):
        options = {"forget_muted": forget_muted, **ranks, **open_options}
        train = recipe_pipeline(
            recipe, args.micro_batch_size, args.seq_length, step_rows, **options
        )
        if train.rows.layout.has_segments:
            raise ValueError(
                f"{recipe}: Megatron takes rows: windows. To keep their documents apart, pass "
                "--reset-attention-mask and --reset-position-ids."
            )
    elif train_rows is not None:
        train = endless(train_rows, args.micro_batch_size)
        cursor.adopt(train, accumulation=(step_rows or 0) // train.global_batch_size or 1)
    if train is not None:
        resuming.go_on(train, args, counts.consumed_train_samples, first_sample)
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


def _counts(args: Any) -> Any:
    """Return what counts the consumed samples: from 0.21 on a train state, and before, `args`."""
    get_train_state = getattr(sys.modules.get("megatron.training"), "get_train_state", lambda: None)
    return get_train_state() or args


def _tokenizer(args: Any) -> Any:
    # On 0.16, get_tokenizer() is a legacy one, whose ids may not be those in the data.
    if not getattr(args, "legacy_tokenizer", True):
        from megatron.core.tokenizers.text.utils.build_tokenizer import build_tokenizer

        return build_tokenizer(args)
    from megatron.training import get_tokenizer

    return get_tokenizer()
