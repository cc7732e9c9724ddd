"""Train, validation and test iterators for Megatron-LM's `--dataloader-type external`."""

import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

from megatron.core import parallel_state
from torch import Tensor

from streamtok.integrations.megatron import blends, resuming
from streamtok.integrations.megatron.batches import Converter
from streamtok.pipeline import Pipeline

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
    args: Any, tokenizer: Any = None, *, first_sample: int = 0, **open_options: Any
) -> list[_Batches | None]:
    """Return train, validation and test iterators, or None for a split with no data.

    Each starts after the samples that Megatron has consumed, and reads nothing until asked.

    Args:
        args: Megatron's arguments, after it has loaded its checkpoint.
        tokenizer: Gives the `eod` and `pad` ids. By default, the one that `pretrain_gpt.py` uses.
        first_sample: For a run that goes over to other data: the samples consumed by then. The
            new data begins there, at its first row.
        open_options: Arguments for `open_corpus`, such as `storage_options`.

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
    convert = Converter(args, _tokenizer(args) if tokenizer is None else tokenizer)
    ranks = {
        "rank": parallel_state.get_data_parallel_rank(),
        "world_size": parallel_state.get_data_parallel_world_size(),
    }
    evaluation_size = getattr(args, "eval_micro_batch_size", None) or args.micro_batch_size
    train, valid, test = (
        None if rows is None else Pipeline(rows, size, seed=args.seed, repeat=True, **ranks)
        for rows, size in zip(
            blends.rows_by_split(args, open_options),
            (args.micro_batch_size, evaluation_size, evaluation_size),
            strict=True,
        )
    )
    counts = _counts(args)
    if train is not None:
        resuming.go_on(train, args, counts.consumed_train_samples, first_sample)
    if valid is not None and not getattr(args, "skip_train", False):
        valid.seek(position=counts.consumed_valid_samples)
    return [None if split is None else map(convert, split) for split in (train, valid, test)]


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
