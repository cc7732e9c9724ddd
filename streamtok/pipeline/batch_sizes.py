"""A pipeline's batch size at each step: as it was given, and as it has been set since."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from streamtok.limits import MAX_BATCH_ROWS, checked_int

MAX_CHANGES = 10_000


@dataclass(frozen=True)
class BatchSizes:
    """Rows per batch on one rank, by the first step that has them.

    >>> BatchSizes({0: 4, 5: 6, 9: 8}).assigning(7, 2).schedule
    {0: 4, 5: 6, 7: 2}
    """

    given: dict[int, int]
    assigned: dict[int, int] = field(default_factory=dict)
    """Set during the run. A program that resumes may not set them again, so the state has them."""

    @classmethod
    def of(cls, batch_size: int | Mapping[int, int]) -> "BatchSizes":
        sizes = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        if len(sizes) > MAX_CHANGES:
            raise ValueError(
                f"batch_size changes {len(sizes):,} times. The limit is {MAX_CHANGES:,}."
            )
        given = {
            checked_int("A step in batch_size", step, 0): checked_size(size)
            for step, size in sizes.items()
        }
        if 0 not in given:
            raise ValueError("batch_size needs a size for step 0, as in {0: 4, 1000: 8}.")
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

    def resuming(self, saved: "BatchSizes", saved_world_size: int, world_size: int) -> "BatchSizes":
        """Take over what a run had set, if it was built with these sizes: by rank, or in all."""
        if self.assigned or not saved.assigned:
            return self
        if saved.given == self.given:
            return saved
        if times(saved.given, saved_world_size) != times(self.given, world_size):
            return self
        in_all = times(saved.assigned, saved_world_size).items()
        return BatchSizes(self.given, {step: max(1, rows // world_size) for step, rows in in_all})


def checked_size(size: int) -> int:
    return checked_int("batch_size", size, 1, MAX_BATCH_ROWS)


def times(sizes: dict[int, int], world_size: int) -> dict[int, int]:
    return {step: size * world_size for step, size in sizes.items()}


def _changes(sizes: dict[int, int]) -> dict[int, int]:
    changes: dict[int, int] = {}
    for step, size in sorted(sizes.items()):
        if size != next(reversed(changes.values()), None):
            changes[step] = size
    return changes
