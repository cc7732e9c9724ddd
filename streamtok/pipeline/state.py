"""The checkpoint format: one fixed key, holding versioned JSON with a checksum.

A version covers the order of rows too: a state must resume onto the rows it was saved before.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamtok.errors import CheckpointError
from streamtok.limits import MAX_STATE_BYTES
from streamtok.order import Pace, Timeline
from streamtok.pipeline.batch_sizes import BatchSizes
from streamtok.rows.base import SavedRun, checksum

KEY = "streamtok"
VERSION = 3
"""It has the rows of 2. It may have `muted`, and `unseen` is strict with the stage after it."""


@dataclass(frozen=True)
class State(SavedRun):
    batch_sizes: tuple[BatchSizes, int] | None = None
    """With the world size that they are for. Only if `batch_size` was set during the run."""
    version: int = VERSION
    whole_steps: bool = False
    """Whether its steps are an optimizer's, and not batches. No row depends on it."""
    recipe_skips: tuple[tuple[int, int], ...] = ()
    """The skipped steps that a recipe lists. An edit may take back those that lie ahead."""


def encode(state: State) -> dict[str, str]:
    fields = {
        "version": state.version,
        "step": state.step,
        "position": state.position,
        "num_rows": state.timeline.num_rows,
        "paces": state.timeline.paces,
        "skips": state.timeline.skips,
        "seed": state.seed,
        "shuffle": state.shuffle,
        "rows": state.rows,
        "recounted": [state.timeline.recounted_at, *state.timeline.dropped_earlier],
        "muted": state.muted,
        "whole_steps": state.whole_steps,
        "recipe_skips": state.recipe_skips,
    }
    if state.batch_sizes is not None:
        sizes, world_size = state.batch_sizes
        fields["batch_sizes"] = [[*sizes.given.items()], [*sizes.assigned.items()], world_size]
    return {KEY: json.dumps(fields | {"checksum": checksum(fields)}, separators=(",", ":"))}


def decode(saved: Mapping[str, Any]) -> State:
    text = saved.get(KEY) if isinstance(saved, Mapping) else None
    if not isinstance(text, str):
        raise CheckpointError(f"This state has no {KEY!r} string. Pass what state_dict() returned.")
    try:
        if len(text) > MAX_STATE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_STATE_BYTES >> 20} MiB")
        fields = json.loads(text)
        if (version := fields["version"]) > VERSION:
            raise CheckpointError(f"A state of version {version} needs a newer streamtok. Upgrade.")
        if fields.pop("checksum") != checksum(fields):
            raise ValueError("its checksum does not match")
        return _state_of(fields)
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"The state is damaged: {error}. Use another checkpoint.") from error


def _state_of(fields: dict[str, Any]) -> State:
    paces = tuple(Pace(*pace) for pace in fields["paces"])
    skips = tuple(map(tuple, fields["skips"]))
    recounted_at, *dropped = fields.get("recounted", [0])
    sizes = None
    if "batch_sizes" in fields:
        given, assigned, world_size = fields["batch_sizes"]
        sizes = BatchSizes(dict(given), dict(assigned)), world_size
    state = State(
        step=fields["step"],
        timeline=Timeline(fields["num_rows"], paces, skips, recounted_at, tuple(dropped)),
        seed=fields["seed"],
        shuffle=fields["shuffle"],
        rows=fields["rows"],
        muted=fields.get("muted", {}),
        batch_sizes=sizes,
        version=fields["version"],
        whole_steps=fields.get("whole_steps", False),
        recipe_skips=tuple(map(tuple, fields.get("recipe_skips", []))),
    )
    if state.position != fields["position"]:
        raise ValueError("its step and position do not agree")
    return state
