"""Which edits of a recipe a state survives: any to the future, and none to the past."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from streamtok.errors import CheckpointError
from streamtok.order import Timeline
from streamtok.pipeline.state import State
from streamtok.recipes.schema import Recipe
from streamtok.rows import Rows


def continuing(recipe: Recipe, rows: Rows, saved: State, step_rows: Callable[[int], int]) -> State:
    """Check a state's past, and return it without the skips that its recipe had ahead."""
    bare = replace(saved.timeline, skips=())
    _check_phases(recipe, rows, saved, bare.position(saved.step))
    if recipe.skip or (recipe.global_batch_size and saved.whole_steps):
        _check_sizes(recipe, saved, step_rows)

    def behind(ranges: list[range]) -> Timeline:
        return bare.skipping(range(steps.start, min(steps.stop, saved.step)) for steps in ranges)

    listed = [range(start, stop) for start, stop in saved.recipe_skips]
    was, now = behind(listed), behind(recipe.skipped_steps)
    with recipe.at("skip"):
        if now.without(was.skips) != now or saved.timeline.without(now.skips) != saved.timeline:
            raise CheckpointError(
                f"It differs before step {saved.step}, which the run has reached, and was "
                f"{[*map(list, saved.recipe_skips)]}. Put it back, or load an earlier checkpoint."
            )
    ahead = bare.skipping(range(max(steps.start, saved.step), steps.stop) for steps in listed)
    return replace(saved, timeline=saved.timeline.restoring(ahead.skips))


def _check_phases(recipe: Recipe, rows: Rows, saved: State, position: int) -> None:
    if saved.rows["rows"] != "mix" or saved.rows["seq_len"] != recipe.seq_len:
        return
    # Only the weights count here, and not whether the run began on plain rows.
    changed = rows.first_change(saved.rows | {"began": rows.identity().get("began")})
    changed = recipe.num_rows if changed is None else min(changed, recipe.num_rows)
    if changed >= position:
        return
    number = bisect_left(recipe.edges, changed)
    keys = [f"phases[{number - 1}].tokens"] if number else []
    if changed < recipe.num_rows:
        number -= recipe.edges[number] > changed
        keys += [f"phases[{number}].weights", *(["groups"] if recipe.groups else [])]
    with recipe.at(" or ".join(keys)):
        raise CheckpointError(
            f"The blend differs after {changed * recipe.seq_len:,} tokens, and the run has had "
            f"{position * recipe.seq_len:,}. Keep phases and names up to there, and add a phase."
        )


def _check_sizes(recipe: Recipe, saved: State, step_rows: Callable[[int], int]) -> None:
    changes = {*(recipe.global_batch_size or ()), *(pace.step for pace in saved.timeline.paces)}
    past = [step for step in sorted(changes) if step < saved.step]
    sizes = {step: saved.timeline.pace_of(step)[0].step_rows for step in past}
    with recipe.at("global_batch_size"):
        if any(size != step_rows(step) for step, size in sizes.items()):
            sizes[saved.step] = step_rows(saved.step)
            raise CheckpointError(f"Past steps had another size. To change it now, write {sizes}.")


def naming_edits(recipe: Recipe | None, rows: Rows, saved: State) -> AbstractContextManager[None]:
    """Name the keys that are to blame, if the pipeline refuses a state."""
    if recipe is None:
        return nullcontext()
    keys = []
    for part in rows.blended:
        if part.name in saved.rows.get("sources", ()):
            was = saved.rows["shared"] | saved.rows["sources"][part.name][1]
            now = part.rows.identity()
            if was["data"].get("selection") != now["data"].get("selection"):
                keys.append(f"sources.{part.name}.where")
            elif part.rows.differences(was, saved.position):
                keys += [f"sources.{part.name}"] + ["rows"] * (was["data"] == now["data"])
    if keys:
        keys = [*dict.fromkeys(keys[:5]), *(["after"] if recipe.after else [])]
    return recipe.at(" or ".join(keys) or "its past was edited")
