"""Mixtures: named rows, blended by exact quotas that may change on a schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from streamtok.corpus import Corpus
from streamtok.errors import DataError, name_some
from streamtok.order import Indices, Lanes, Shuffle, default_block_rows
from streamtok.order.mixture import MixtureOrder, Phase, Source
from streamtok.rows.base import Rows, RowSlice
from streamtok.rows.layout import Layout
from streamtok.rows.schedule import (
    Schedule,
    Weights,
    before,
    checked_schedule,
    first_difference,
    past_differences,
)
from streamtok.rows.sources import Sources, columns_of
from streamtok.rows.spans import Spans
from streamtok.storage import Session

MAX_SOURCES = 10_000


def mix(
    sources: Mapping[str, Rows], weights: Weights | Mapping[int, Weights] | None = None
) -> Rows:
    """Blend rows into one endless stream, in which each source runs through epochs of its own.

    Batches gain `source`: for each row, the index of its source in `sources`.

    Args:
        sources: Windows, packed rows or documents of one length, by name. The names, not their
            order, decide which rows come when.
        weights: Each source's share of the rows, on any scale. By default its number of rows.
            Or a schedule, `{position: weights}` with positions in rows over all ranks, in which
            a source left out has weight 0.
    """
    if not isinstance(sources, Mapping):
        raise TypeError(
            f'mix takes rows by name, such as {{"web": rows}}, not {type(sources).__name__}.'
        )
    if not 1 <= len(sources) <= MAX_SOURCES:
        raise ValueError(f"mix takes from 1 to {MAX_SOURCES:,} sources, not {len(sources):,}.")
    for name, rows in sources.items():
        _check_source(name, rows)
    sources = {str(name): rows for name, rows in sources.items()}
    by_length = {columns_of(rows): name for name, rows in sources.items()}
    if len(by_length) > 1:
        lengths = name_some([f"{name!r} has {length}" for length, name in by_length.items()])
        raise ValueError(f"The sources of a mixture need one seq_len, but {lengths}.")
    if weights is None:
        weights = {name: len(rows) for name, rows in sources.items()}
    return Mixture(Sources(sources), checked_schedule(weights, sources))


def _check_source(name: object, rows: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A source's name must be a string, not {name!r}.")
    if not isinstance(rows, Rows):
        raise TypeError(
            f"The source {name!r} must be rows, not {type(rows).__name__}. Wrap a corpus in "
            "st.windows(corpus, seq_len)."
        )
    if isinstance(rows, Mixture | MixtureSlice):
        raise TypeError(
            f"The source {name!r} is itself a mixture. Name its sources in the outer one instead, "
            "with their weights multiplied."
        )
    if not rows.corpora:
        raise TypeError(
            f"The source {name!r} is records, which cannot be mixed, as their fields are unknown. "
            "Store its tokens with st.write, or open its files with st.open_corpus."
        )
    if len(rows) == 0:
        raise DataError(f"The source {name!r} has no rows. Check its slice, or leave it out.")


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Rows):
    """Its rows are those of all sources, once each. The blend is in its order."""

    sources: Sources
    schedule: Schedule
    endless: ClassVar[bool] = True

    def __repr__(self) -> str:
        return f"Mixture({name_some(self.sources.names)})"

    def __len__(self) -> int:
        return int(self.sources.first_rows[-1])

    def __getitem__(self, rows: slice) -> Rows:
        kept = super().__getitem__(rows)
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
    def max_row_tokens(self) -> int:
        return max(rows.max_row_tokens for rows in self.sources.rows)

    @cached_property
    def mean_row_tokens(self) -> int:
        return max(rows.mean_row_tokens for rows in self.sources.rows)

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.sources.spans(session, rows)

    @property
    def block_rows(self) -> int:
        # Nothing here may depend on the sources, or adding one would change the past.
        return default_block_rows(self.seq_len)

    def order(self, shuffle: Shuffle, seed: int) -> MixtureOrder:
        if shuffle == "shards":
            raise ValueError(
                'shuffle="shards" does not apply to a mixture. Use True, "exact" or False.'
            )
        lanes = shuffle if isinstance(shuffle, Lanes) else Lanes(block_rows=1)
        names = self.sources.names
        return MixtureOrder(
            [Source(name, len(rows), rows.block_rows > 1) for name, rows in self.sources.items()],
            [
                Phase(start, tuple(weights.get(name, 0) for name in names))
                for start, weights in self.schedule.items()
            ],
            seed if shuffle else None,
            lanes=lanes.count,
            block_rows=lanes.block_rows or self.block_rows,
        )

    def identity(self) -> dict[str, Any]:
        """A source's line has its weight in each phase, and what it does not share with all."""
        own = {name: rows.identity() for name, rows in self.sources.items()}
        shared = {
            key: value
            for key, value in own[self.sources.names[0]].items()
            if all(key in other and other[key] == value for other in own.values())
        }
        return {
            "rows": "mix",
            "seq_len": self.seq_len,
            "phases": list(self.schedule),
            "shared": shared,
            "sources": {
                name: [
                    [weights.get(name, 0) for weights in self.schedule.values()],
                    {key: value for key, value in identity.items() if key not in shared},
                ]
                for name, identity in own.items()
            },
        }

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        return self.blend_differences(saved, position) + _slice_differences(saved, None)

    def first_change(self, saved: dict[str, Any]) -> int | None:
        return first_difference(_saved_schedule(saved), self.schedule)

    def blend_differences(self, saved: dict[str, Any], position: int) -> list[str]:
        if saved["rows"] != "mix":
            return [f"it was on {saved['rows']}, not a mixture (to go on in one, see st.unseen)"]
        if saved["seq_len"] != self.seq_len:
            return [f"seq_len was {saved['seq_len']} and is now {self.seq_len}"]
        lines, schedule = saved["sources"], _saved_schedule(saved)
        current = dict(self.sources.items())
        used = set().union(*before(schedule, position).values())
        if gone := sorted(used - set(current)):
            return [
                f"the run drew on {name_some(gone)}, which the mixture now lacks (keep the same "
                f"names, and to stop using a source give it weight 0 from position {position} on)"
            ]
        found = past_differences(schedule, self.schedule, position, current)
        for name in sorted(current.keys() & (used or schedule[0].keys())):
            changes = current[name].differences(saved["shared"] | lines[name][1], position)
            found += [f"in the source {name!r}, {change}" for change in changes]
        return found[:10]


@dataclass(frozen=True, eq=False)
class MixtureSlice(RowSlice):
    """A stretch of a mixture's unshuffled stream: fixed, finite rows that hold its blend."""

    whole: Mixture

    @cached_property
    def _stream(self) -> MixtureOrder:
        return self.whole.order(False, 0)

    def in_whole(self, rows: Indices) -> Indices:
        return self._stream.rows_at(rows + self.start)

    def _slice(self, start: int, stop: int) -> Rows:
        return MixtureSlice(self.whole, self.start + start, self.start + stop)

    @property
    def block_rows(self) -> int:
        return 1

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.whole.spans(session, self.in_whole(rows))

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        found = self.whole.blend_differences(saved, self.stop)
        return found + _slice_differences(saved, [self.start, self.stop])


def _saved_schedule(saved: dict[str, Any]) -> Schedule:
    return {
        start: {name: line[0][phase] for name, line in saved["sources"].items() if line[0][phase]}
        for phase, start in enumerate(saved["phases"])
    }


def _slice_differences(saved: dict[str, Any], current: list[int] | None) -> list[str]:
    was = saved.get("row_slice")
    return [] if was == current else [f"row_slice was {was} and is now {current}"]
