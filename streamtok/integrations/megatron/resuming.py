"""Goes on from a checkpoint of Megatron's, which counts samples and holds the job's arguments.

Each job adds the pipeline's state at its start to those arguments. With the samples consumed since,
that gives the state at any of its checkpoints.
"""

from copy import copy
from dataclasses import replace
from typing import Any

from streamtok.errors import CheckpointError
from streamtok.pipeline import Pipeline, state


def go_on(pipeline: Pipeline, args: Any, consumed: int, first_sample: int) -> None:
    if consumed < first_sample:
        raise CheckpointError(
            f"first_sample is {first_sample:,}, but Megatron has consumed only {consumed:,} "
            "samples. Load the checkpoint at which this data was to begin."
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
