"""Mixtures: named rows, blended by exact quotas that may change on a schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from streamtok.corpus import Corpus
from streamtok.errors import DataError, name_some
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.mixing import saved_blends
from streamtok.mixing.finite_order import FiniteOrder
from streamtok.mixing.remainder import mixed_remainder
from streamtok.mixing.saved_blends import saved_schedule
from streamtok.mixing.schedule import Schedule, before, first_difference
from streamtok.mixing.sequences import BlendedOrder, PlainStart, Sequences, Source
from streamtok.mixing.sources import Sources
from streamtok.mixing.weighted_order import MixtureOrder, Phase
from streamtok.order import Indices, Lanes, Order, Shuffle, Timeline, default_block_rows
from streamtok.order.orders import SingleOrder
from streamtok.order.remainder import RowSet
from streamtok.rows.base import Part, Rows, RowSlice, slice_differences
from streamtok.rows.layout import Layout
from streamtok.rows.saved_run import Saved, shuffle_from
from streamtok.rows.spans import Spans
from streamtok.storage import Session


class PlainRun(NamedTuple):
    """The source that a run began on, before it became a mixture, and the shuffle that it had."""

    name: str
    shuffle: Shuffle
    shuffle_record: Any


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Rows):
    """Its rows are those of all sources, once each. The blend is in its order."""

    sources: Sources
    schedule: Schedule
    began: PlainRun | None = None
    is_by_size: bool = False
    """Whether it was given neither weights nor passes."""
    endless: ClassVar[bool] = True

    def __repr__(self) -> str:
        return f"Mixture({name_some(self.sources.names)})"

    def __len__(self) -> int:
        return int(self.sources.first_rows[-1])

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

    @property
    def seq_len(self) -> int:
        return self.sources.seq_len

    @property
    def corpora(self) -> Sequence[Corpus]:
        return self.sources.corpora

    @property
    def layout(self) -> Layout:
        return self.sources.layout

    @cached_property
    def shift_limit(self) -> int:
        return max(rows.shift_limit for rows in self.sources.rows)

    @cached_property
    def max_row_tokens(self) -> int:
        return max(rows.max_row_tokens for rows in self.sources.rows)

    @cached_property
    def mean_row_tokens(self) -> int:
        return max(rows.mean_row_tokens for rows in self.sources.rows)

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.sources.spans(session, rows)

    # What they are made of

    @property
    def parts(self) -> Sequence[Part]:
        return self.sources.parts

    @property
    def blended(self) -> Sequence[Part]:
        return self.sources.as_given(self.parts)

    def in_parts(self, rows: Indices) -> list[tuple[str | None, int]]:
        parts = [self.parts[source] for source in self.sources.split(rows)[0]]
        pairs = zip(parts, rows.tolist(), strict=True)
        return [(part.name, row - part.first_row) for part, row in pairs]

    def in_one_pass(self) -> Rows:
        sizes = {name: len(rows) for name, rows in self.sources.items()}
        return FiniteMixture(self.sources, {0: sizes}) if self.is_by_size else self

    def weights_at(self, position: int) -> list[int]:
        weights = self.schedule[max(before(self.schedule, position + 1))]
        return [weights.get(name, 0) for name in self.sources.given]

    @property
    def weight_changes(self) -> Sequence[int]:
        return [*self.schedule][1:]

    def served(self, order: Order, position: int) -> Indices:
        if isinstance(order, BlendedOrder):
            counts = order.served(position)
        else:  # An evaluation takes the sources in turn.
            epochs, rest = divmod(position, len(self))
            edges = self.sources.first_rows
            counts = np.diff(epochs * edges + np.minimum(edges, rest))
        return np.array(self.sources.as_given(counts.tolist()))

    def unserved(
        self, order: Order, timeline: Timeline, position: int, *, current: bool
    ) -> list[RowSet]:
        epochs = max(1, -(-position // timeline.num_rows)) if current else 1
        end = MAX_POSITION if self.endless else epochs * timeline.num_rows
        return self.sources.as_given(
            mixed_remainder(cast(BlendedOrder, order), timeline, position, end, current=current)
        )

    # In which order

    @property
    def block_rows(self) -> int:
        # Nothing here may depend on the sources, or adding one would change the past.
        return default_block_rows(self.seq_len)

    def order(self, shuffle: Shuffle, seed: int) -> BlendedOrder:
        if shuffle == "shards":
            raise ValueError(
                'shuffle="shards" does not apply to a mixture. Use True, "exact" or False.'
            )
        lanes = shuffle if isinstance(shuffle, Lanes) else Lanes(block_rows=1)
        names, block_rows = self.sources.names, lanes.block_rows or self.block_rows
        phases = [
            Phase(start, tuple(weights.get(name, 0) for name in names))
            for start, weights in self.schedule.items()
        ]
        sources = [
            Source(name, len(rows), rows.block_rows > 1) for name, rows in self.sources.items()
        ]
        sequences = Sequences(
            sources, seed if shuffle else None, block_rows, self._plain_start(seed)
        )
        blend = MixtureOrder if self.endless else FiniteOrder
        return blend(sequences, phases, lanes=lanes.count, block_rows=block_rows)

    def _plain_start(self, seed: int) -> PlainStart | None:
        """The plain rows that the run began on are its first phase."""
        if self.began is None:
            return None
        source = self.sources.names.index(self.began.name)
        order = cast(SingleOrder, self.sources.rows[source].order(self.began.shuffle, seed))
        _, *later_starts = self.schedule
        return PlainStart(source, order, later_starts[0] if later_starts else MAX_POSITION)

    # What a checkpoint records

    @property
    def _began(self) -> list[Any] | None:
        return None if self.began is None else [self.began.name, self.began.shuffle_record]

    def identity(self) -> dict[str, Any]:
        began = {"began": self._began} if self.began else {}
        return began | saved_blends.identity(self.sources, self.schedule)

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        moved = slice_differences(saved.get("row_slice"), None)
        return self.blend_differences(saved, position) + moved

    def blend_differences(self, saved: dict[str, Any], position: int) -> list[str]:
        return saved_blends.differences(
            saved, position, self.sources, self.schedule, endless=self.endless
        )

    def first_change(self, saved: dict[str, Any]) -> int | None:
        if saved.get("began") != self._began:
            return 0
        return first_difference(saved_schedule(saved), self.schedule)

    def continuing(self, saved: Saved, shuffle: Shuffle) -> tuple[Rows, Saved, list[str]]:
        if saved.rows["rows"] not in ("mix", "records"):
            saved = self._restated(saved, shuffle)
        _, _, differences = super().continuing(saved, shuffle)
        if differences:
            return self, saved, differences
        rows = self
        # A run that has served nothing and now has other weights has no past to keep.
        if saved.rows.get("began") and (saved.position or self._starts_as(saved.rows)):
            name, record = saved.rows["began"]
            plain = PlainRun(name, shuffle_from(record), record)
            rows = replace(self, began=plain)
            if record != dict(self.sources.items())[name].shuffle_record(plain.shuffle):
                differences.append(f"the source {name!r} is cut into other shards")
        rows, saved, too_late = rows._with_phases_of(saved)
        return rows, saved, differences + too_late

    def _restated(self, saved: Saved, shuffle: Shuffle) -> Saved:
        """Restate a run on plain rows as one on a mixture that has had only them."""
        name, rows = saved_blends.source_of_plain_run(saved, self.sources, self.schedule)
        identity = saved_blends.plain_identity(saved, name, self.seq_len, endless=self.endless)
        saved = replace(saved, muted=dict(zip([name], saved.muted.values(), strict=False)))
        # A mixture has blocks of its own size, and cannot shuffle shards.
        is_alike = saved.shuffle == rows.shuffle_record(shuffle)
        if is_alike or shuffle_from(saved.shuffle) == "shards":
            return replace(saved, rows=identity, shuffle=self.shuffle_record(shuffle))
        return replace(saved, rows=identity)

    def _starts_as(self, saved: dict[str, Any]) -> bool:
        return saved_schedule(saved)[0] == self.schedule[0]

    def _with_phases_of(self, saved: Saved) -> tuple["Mixture", Saved, list[str]]:
        """Its own schedule has them already. Only its number of rows may have changed."""
        if all(pace.epoch_end == "cross" for pace in saved.timeline.paces):
            saved = replace(saved, timeline=replace(saved.timeline, num_rows=len(self)))
        return self, saved, []


class FiniteMixture(Mixture):
    """Its schedule holds each source's rows in an epoch. Only a loaded state adds phases to it."""

    endless: ClassVar[bool] = False

    def __len__(self) -> int:
        return self._num_rows

    @cached_property
    def _num_rows(self) -> int:
        return sum(self.schedule[max(self.schedule)].values())

    def each_row_once(self) -> Mixture:
        return Mixture(self.sources, {0: dict.fromkeys(self.sources.names, 1)})

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"passes": True}

    def unserved(
        self, order: Order, timeline: Timeline, position: int, *, current: bool
    ) -> list[RowSet]:
        counts = self.schedule[max(self.schedule)]
        in_part = [
            name for name, rows in self.sources.items() if 0 < counts.get(name, 0) < len(rows)
        ]
        if in_part and position > len(self) and not current:
            raise DataError(
                f"The run is past its first epoch, and each epoch takes another part of "
                f"{name_some(in_part)}. unseen can tell what is left only up to the end of the "
                "first, unless you pass tokens=."
            )
        return super().unserved(order, timeline, position, current=current)

    def _starts_as(self, saved: dict[str, Any]) -> bool:
        past = saved_schedule(saved)
        return past[0] == past[max(past)] == self.schedule[0]

    def _with_phases_of(self, saved: Saved) -> tuple[Mixture, Saved, list[str]]:
        past, counts = saved_schedule(saved.rows), self.schedule[0]
        if past[max(past)] == counts:
            return replace(self, schedule=past), saved, []
        rows = replace(self, schedule=before(past, saved.position) | {saved.position: counts})
        timeline = saved_blends.with_a_new_end(saved, len(self))
        return rows, replace(saved, timeline=timeline), saved_blends.epoch_differences(saved)


@dataclass(frozen=True, eq=False)
class MixtureSlice(RowSlice):
    """A stretch of a mixture's unshuffled stream: fixed, finite rows that hold its blend."""

    whole: Mixture

    @cached_property
    def _stream(self) -> BlendedOrder:
        return self.whole.order(False, 0)

    def _in_whole(self, rows: Indices) -> Indices:
        return self._stream.rows_at(rows + self.start)

    @property
    def parts(self) -> Sequence[Part]:
        return self.whole.parts

    def in_parts(self, rows: Indices) -> list[tuple[str | None, int]]:
        return self.whole.in_parts(self._in_whole(rows))

    def numbers_of(self, row: int) -> list[int]:
        numbers = []
        for epoch in count():
            position = self._stream.position_of(row, epoch)
            if position is None or position >= self.stop:
                break
            numbers.append(position - self.start)
        return [number for number in numbers if number >= 0]

    @property
    def block_rows(self) -> int:
        return 1

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.whole.spans(session, self._in_whole(rows))

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        found = self.whole.blend_differences(saved, self.stop)
        if not (found or self.whole.endless) and self.whole.first_change(saved) is not None:
            found = ["the passes differ"]
        return found + slice_differences(saved.get("row_slice"), [self.start, self.stop])
