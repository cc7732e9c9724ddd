"""A pipeline's batch size at each step: as it was given, and as it has been set since."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from streamtok.limits import MAX_BATCH_ROWS, checked_int

_MAX_CHANGES = 10_000


@dataclass(frozen=True)
class BatchSizes:
    """Rows per batch on one rank, or per step on all, by the first step that has them.

    >>> BatchSizes({0: 4, 5: 6, 9: 8}).assigning(7, 2).schedule
    {0: 4, 5: 6, 7: 2}
    """

    given: dict[int, int]
    assigned: dict[int, int] = field(default_factory=dict)
    """Set during the run. A program that resumes may not set them again, so the state has them."""

    @classmethod
    def of(cls, batch_size: int | Mapping[int, int], name: str = "batch_size") -> "BatchSizes":
        sizes = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        checked_int(f"The number of changes in {name}", len(sizes), 0, _MAX_CHANGES)
        given = {
            checked_int(f"A step in {name}", step, 0): checked_int(name, size, 1, MAX_BATCH_ROWS)
            for step, size in sizes.items()
        }
        if 0 not in given:
            raise ValueError(f"{name} needs a size for step 0, as in {{0: 4, 1000: 8}}.")
        return cls(_changes(given))

    @cached_property
    def schedule(self) -> dict[int, int]:
        first = min(self.assigned, default=None)
        given = {step: size for step, size in self.given.items() if first is None or step < first}
        return _changes(given | self.assigned)

    def at(self, step: int) -> int:
        return next(size for first, size in reversed(self.schedule.items()) if first <= step)

    def assigning(self, step: int, size: int) -> "BatchSizes":
        """Return the same sizes before `step`, and `size` from there on."""
        if step == 0:
            return BatchSizes({0: size})
        earlier = {first: rows for first, rows in self.assigned.items() if first < step}
        return BatchSizes(self.given, earlier | {step: size})

    def regrouped(self, old_batches: int, new_batches: int) -> "BatchSizes":
        """Return the same changes, for steps of so many batches in place of so many."""
        given, assigned = (
            {-(-step * old_batches // new_batches): size for step, size in sizes.items()}
            for sizes in (self.given, self.assigned)
        )
        return BatchSizes(given, assigned)

    def resuming(
        self, saved: "BatchSizes", saved_world_size: int, world_size: int, step: int
    ) -> "BatchSizes":
        """Take over what a run had set, if it was built with these sizes: by rank, or in all."""
        if self.assigned or not saved.assigned:
            return self
        has_reached_size = self.at(step) * world_size == saved.at(step) * saved_world_size
        if saved.given == self.given and (world_size == saved_world_size or not has_reached_size):
            return saved
        began_alike = times(saved.given, saved_world_size) == times(self.given, world_size)
        if not began_alike and saved.given != self.given:
            return self
        in_all = times(saved.assigned, saved_world_size).items()
        return BatchSizes(self.given, {at: max(1, rows // world_size) for at, rows in in_all})


def check_divides(step_rows: int, batch_size: int, world_size: int) -> None:
    unit = batch_size * world_size
    if step_rows % unit == 0:
        return
    below = step_rows // unit * unit
    advice = f"Use global_batch_size={f'{below} or ' if below else ''}{below + unit}"
    if step_rows % world_size == 0:
        fitting = next(n for n in range(batch_size, 0, -1) if step_rows % (n * world_size) == 0)
        advice += f", or batch_size={fitting}"
    raise ValueError(
        f"global_batch_size={step_rows} is not a multiple of {unit}, which is "
        f"batch_size={batch_size} on each of {world_size} ranks. {advice}."
    )


def times(sizes: dict[int, int], world_size: int) -> dict[int, int]:
    return {step: size * world_size for step, size in sizes.items()}


def _changes(sizes: dict[int, int]) -> dict[int, int]:
    alike = groupby(sorted(sizes), key=sizes.__getitem__)
    return {next(steps): size for size, steps in alike}
