"""Mixtures: named rows, blended by exact quotas that may change on a schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from streamtok.concurrency import map_concurrently
from streamtok.errors import DataError, name_some
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.mixing import saved_blends
from streamtok.mixing.finite_order import FiniteOrder
from streamtok.mixing.saved_blends import Schedule, before, first_difference
from streamtok.mixing.sequences import BlendedOrder, PlainStart, Sequences
from streamtok.mixing.weighted_order import MixtureOrder
from streamtok.order import Indices, Lanes, Order, Shuffle, Timeline
from streamtok.order.grouping import groups_of
from streamtok.order.orders import SingleOrder, default_block_rows
from streamtok.order.remainder import RowSet
from streamtok.rows import Layout, Rows, Spans
from streamtok.rows.base import Part, RowSlice, Saved, shuffle_from, unsliced
from streamtok.rows.windows import Windows
from streamtok.storage import Session

_INDEXES_AT_ONCE = 16
_WINDOWS = -1


@dataclass(eq=False, repr=False)
class Mixture(Rows):
    """Its rows are those of all sources, once each, in order of name. The blend is in its order.

    Unless it is endless, its schedule holds each source's rows in an epoch, and only a loaded state
    adds phases to that.
    """

    given: Mapping[str, Rows]
    schedule: Schedule
    endless: bool = True
    is_by_size: bool = False
    """Whether it was given neither weights nor passes."""
    began: list[Any] | None = None
    """If the run began on plain rows: their name here, and the record of their shuffle."""
    is_mixed = True

    def __post_init__(self) -> None:
        self.sources = dict(sorted(self.given.items()))
        sources = list(self.sources.values())
        self._edges = np.cumsum([0, *map(len, sources)])
        self._parts = list(map(Part, self.sources, sources, self._edges.tolist()))
        self.num_rows = int(self._edges[-1])
        if not self.endless:
            self.num_rows = sum(self.schedule[max(self.schedule)].values())
        self.corpora = [rows.corpora[0] for rows in sources]
        self.shift_limit = max(rows.shift_limit for rows in sources)
        self.max_row_tokens = max(rows.max_row_tokens for rows in sources)
        self.mean_row_tokens = max(rows.mean_row_tokens for rows in sources)
        self.weight_changes = [*self.schedule][1:]

        numbers = sorted(range(len(sources)), key=list(self.given).__getitem__)
        self._as_given = np.argsort(numbers)
        layouts = [rows.layout for rows in sources]
        tables = [tables for layout in layouts for tables in layout.stored.tables]
        # A batch has the keys of every source, whichever are in it.
        self.layout = Layout(
            columns=layouts[0].columns,
            multiple_of=layouts[0].columns,
            labellings=[layout.labellings[0] for layout in layouts],
            has_loss_mask=any(layout.has_loss_mask for layout in layouts),
            has_segments=any(layout.has_segments for layout in layouts),
            is_one_span=all(layout.is_one_span for layout in layouts),
            lines=layouts[0].lines,
            source_numbers=numbers,
            stored=layouts[0].stored._replace(tables=tables),
        )
        # Nothing else may decide this, or adding a source would change the past.
        self.block_rows = default_block_rows(self.layout.columns)

        wholes, starts = zip(*map(unsliced, sources), strict=True)
        self._wholes, self._shifts = wholes, np.array(starts) - self._edges[:-1]
        self._strides = np.array([rows.stride if type(rows) is Windows else 0 for rows in wholes])

    def __getitem__(self, rows: slice) -> Rows:
        kept = super().__getitem__(rows)
        # An endless stream has rows past `len`.
        if self.endless and rows.stop is not None and rows.stop > len(self):
            stop = checked_int("The slice's stop", rows.stop, 0, MAX_POSITION // 16)
            start = rows.start or 0
            return self._slice(max(0, start + len(self)) if start < 0 else min(start, stop), stop)
        return self._slice(0, len(self)) if kept is self else kept

    def _slice(self, start: int, stop: int) -> Rows:
        return MixtureSlice(self, start, stop)

    async def spans(self, session: Session, rows: Indices) -> Spans:
        sources = self._edges.searchsorted(rows, "right") - 1
        rows, strides = rows + self._shifts[sources], self._strides[sources]
        # Windows are found together, however many sources they are in.
        if strides.all():
            return Spans.windows(sources, rows * strides, self.layout.columns + 1)

        async def spans_of(group: tuple[int, Indices | slice]) -> Spans:
            source, here = group
            if source == _WINDOWS:
                return Spans.windows(sources[here], (rows * strides)[here], self.layout.columns + 1)
            return await self._wholes[source].spans(session, rows[here])

        groups = np.where(strides > 0, _WINDOWS, sources)
        parts = await map_concurrently(spans_of, groups_of(groups), at_once=_INDEXES_AT_ONCE)
        grouped = Spans.concatenate(parts)
        owners = np.argsort(groups, kind="stable")[grouped.owners]
        by_row = np.argsort(owners, kind="stable")
        edges, corpus = np.r_[0, np.cumsum(np.bincount(owners))], sources[owners[by_row]]
        return Spans(edges, corpus, grouped.starts[by_row], grouped.lengths[by_row])

    # What they are made of

    @property
    def parts(self) -> Sequence[Part]:
        return self._parts

    @property
    def blended(self) -> Sequence[Part]:
        return [self._parts[source] for source in self._as_given]

    def each_row_once(self) -> Rows:
        return self if self.endless else Mixture(self.given, {0: dict.fromkeys(self.sources, 1)})

    def in_one_pass(self) -> Rows:
        sizes = {name: len(rows) for name, rows in self.sources.items()}
        return Mixture(self.given, {0: sizes}, endless=False) if self.is_by_size else self

    def weights_at(self, position: int) -> list[int]:
        weights = self.schedule[max(before(self.schedule, position + 1))]
        return [weights.get(name, 0) for name in self.given]

    def served(self, order: Order, position: int) -> Indices:
        if isinstance(order, BlendedOrder):
            counts = order.served(position)
        else:  # An evaluation takes the sources in turn.
            epochs, rest = divmod(position, len(self))
            counts = np.diff(epochs * self._edges + np.minimum(self._edges, rest))
        return counts[self._as_given]

    def unserved(
        self, order: Order, timeline: Timeline, position: int, *, current: bool
    ) -> list[RowSet]:
        weights = zip(self.blended, self.weights_at(MAX_POSITION), strict=True)
        in_part = [part.label for part, weight in weights if 0 < weight < len(part.rows)]
        if in_part and position > len(self) and not (current or self.endless):
            names = name_some(in_part)
            raise DataError(f"Each epoch takes another part of {names}, so unseen needs tokens=.")
        epochs = max(1, -(-position // timeline.num_rows)) if current else 1
        end = MAX_POSITION if self.endless else epochs * timeline.num_rows
        left = cast(BlendedOrder, order).remainders(timeline, position, end, current=current)
        return [left[source] for source in self._as_given]

    # In which order

    def order(self, shuffle: Shuffle, seed: int) -> BlendedOrder:
        if shuffle == "shards":
            raise ValueError('shuffle="shards" does not apply to a mixture. Use True or "exact".')
        lanes = shuffle if isinstance(shuffle, Lanes) else Lanes(block_rows=1)
        block_rows, plain = lanes.block_rows or self.block_rows, None
        if self.began:  # The plain rows that the run began on are its first phase.
            name, record = self.began
            order = cast(SingleOrder, self.sources[name].order(shuffle_from(record), seed))
            stop = min(self.weight_changes, default=MAX_POSITION)
            plain = PlainStart(list(self.sources).index(name), order, stop)
        phases = {
            start: [weights.get(name, 0) for name in self.sources]
            for start, weights in self.schedule.items()
        }
        sizes = {name: len(rows) for name, rows in self.sources.items()}
        # Neighbouring rows of some sources are too alike to be served close together.
        blocks = [block_rows if rows.block_rows > 1 else 1 for rows in self.sources.values()]
        sequences = Sequences(sizes, seed if shuffle else None, blocks, plain)
        blend = MixtureOrder if self.endless else FiniteOrder
        return blend(sequences, phases, lanes.count, block_rows)

    # What a checkpoint records

    def identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"began": self.began} if self.began else {}
        identity |= {"rows": "mix", "seq_len": self.layout.columns}
        identity |= saved_blends.identity(self.sources, self.schedule)
        return identity if self.endless else identity | {"passes": True}

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        return saved_blends.differences(saved, position, self, self.schedule, kept=None)

    def first_change(self, saved: dict[str, Any]) -> int | None:
        if saved.get("began") != self.began:
            return 0
        return first_difference(saved_blends.saved_schedule(saved), self.schedule)

    def continuing(self, saved: Saved, shuffle: Shuffle) -> tuple[Rows, Saved, list[str]]:
        if saved.rows["rows"] not in ("mix", "records"):
            saved = saved_blends.restated(saved, self, self.schedule, shuffle)
        _, _, differences = super().continuing(saved, shuffle)
        if differences:
            return self, saved, differences
        rows, past, timeline = self, saved_blends.saved_schedule(saved.rows), saved.timeline
        # A run that has served nothing and now has other weights has no past to keep.
        is_unchanged = past[0 if self.endless else max(past)] == self.schedule[0]
        if saved.rows.get("began") and (saved.position or is_unchanged):
            name, record = saved.rows["began"]
            if record != self.sources[name].shuffle_record(shuffle_from(record)):
                return self, saved, [f"the source {name!r} is cut into other shards"]
            rows = replace(self, began=[name, record])
        if self.endless:  # Its schedule has the past already, but it may have more rows.
            if all(pace.epoch_end == "cross" for pace in timeline.paces):
                timeline = replace(timeline, num_rows=len(self))
        elif is_unchanged:
            rows = replace(rows, schedule=past)
        elif lengthened := saved_blends.with_a_new_end(saved, len(self)):
            schedule = before(past, saved.position) | {saved.position: self.schedule[0]}
            rows, timeline = replace(rows, schedule=schedule), lengthened
        else:
            differences = ["the passes or sources may change only in the first epoch"]
        return rows, replace(saved, timeline=timeline), differences


class MixtureSlice(RowSlice):
    """A stretch of a mixture's unshuffled stream: fixed, finite rows that hold its blend."""

    whole: Mixture
    is_mixed = True

    def __init__(self, whole: Mixture, start: int, stop: int) -> None:
        super().__init__(whole, start, stop)
        self.block_rows, self._stream = 1, whole.order(False, 0)

    @property
    def parts(self) -> Sequence[Part]:
        return self.whole.parts

    def in_parts(self, rows: Indices) -> list[tuple[str | None, int]]:
        return self.whole.in_parts(self._stream.rows_at(rows + self.start))

    def numbers_of(self, row: int) -> list[int]:
        found: list[int] = []  # Its position in each epoch of its source.
        while (at := self._stream.position_of(row, len(found))) is not None and at < self.stop:
            found.append(at)
        return [at - self.start for at in found if at >= self.start]

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.whole.spans(session, self._stream.rows_at(rows + self.start))

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        kept = [self.start, self.stop]
        found = saved_blends.differences(saved, self.stop, self.whole, self.whole.schedule, kept)
        if found or self.whole.endless or self.whole.first_change(saved) is None:
            return found
        return ["the passes differ"]
