"""Mixtures: named rows, blended by exact quotas that may change on a schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias, cast

from streamtok.corpus import Corpus, StitchedCorpus
from streamtok.corpus.vocabulary import require_one_vocabulary
from streamtok.errors import DataError, name_some
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.order import Indices, Lanes, Shuffle, default_block_rows
from streamtok.order.finite import FiniteOrder
from streamtok.order.mixture import MixtureOrder, Phase
from streamtok.order.orders import SingleOrder
from streamtok.order.sequences import PlainStart, Sequences, Source
from streamtok.rows.base import Rows, RowSlice
from streamtok.rows.layout import Layout
from streamtok.rows.schedule import (
    Schedule,
    Weights,
    before,
    checked_passes,
    checked_schedule,
    first_difference,
    past_differences,
)
from streamtok.rows.sources import Sources, columns_of
from streamtok.rows.spans import Spans
from streamtok.storage import Session

MAX_SOURCES = 10_000
Blend: TypeAlias = MixtureOrder | FiniteOrder


def mix(
    sources: Mapping[str, Rows],
    weights: Weights | Mapping[int, Weights] | None = None,
    *,
    passes: float | Mapping[str, float] | None = None,
) -> Rows:
    """Blend rows into one stream, in which each source runs through epochs of its own.

    Batches gain `source`: for each row, the index of its source in `sources`.

    Args:
        sources: Windows, packed rows or documents of one length, by name. The names, not their
            order, decide which rows come when.
        weights: Each source's share of the rows, on any scale. By default its number of rows,
            or for what `unseen` left of a mixture, the weights that that had. Or a schedule,
            `{position: weights}` with positions in rows over all ranks, in which a source left out
            has weight 0. A mixture by weights is endless.
        passes: In place of weights: how many times an epoch holds the rows of each source, or of
            all. Half a pass is half of the rows, once. A loop ends with the epoch, unless the
            pipeline has `repeat=True`.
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
    require_one_vocabulary(
        (f"the source {name!r}", record)
        for name, rows in sources.items()
        for _, record in rows.corpora[0].tokenizers
    )
    by_lines = {rows.layout.lines: name for name, rows in sources.items()}
    if len(by_lines) > 1:
        raise ValueError(
            f"The source {by_lines[max(by_lines)]!r} is pairs and {by_lines[1]!r} is not, so their "
            "rows have different shapes. Give each kind a pipeline of its own."
        )
    if passes is not None:
        if weights is not None:
            raise ValueError("Give mix weights or passes, not both: either decides the shares.")
        sizes = {name: len(rows) for name, rows in sources.items()}
        return FiniteMixture(Sources(sources), {0: checked_passes(passes, sizes)})
    if weights is None:
        weights = _default_weights(sources)
    return Mixture(Sources(sources), checked_schedule(weights, sources))


def _default_weights(sources: Mapping[str, Rows]) -> dict[str, Any]:
    """By size. Sources that were left from a mixture share theirs out as that mixture did."""
    sizes = {name: len(rows) for name, rows in sources.items()}
    carried = {
        name: corpus.weight
        for name, rows in sources.items()
        if isinstance(corpus := rows.corpora[0], StitchedCorpus) and corpus.weight is not None
    }
    if not any(carried.values()):
        return sizes
    unit = Fraction(sum(sizes[name] for name in carried), sum(carried.values()))
    return sizes | {name: weight * unit for name, weight in carried.items()}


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

    def each_row_once(self) -> "Mixture":
        """Return a mixture whose length and row numbers are those of its sources together."""
        return self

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

    @property
    def block_rows(self) -> int:
        # Nothing here may depend on the sources, or adding one would change the past.
        return default_block_rows(self.seq_len)

    def order(self, shuffle: Shuffle, seed: int) -> Blend:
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
        plain = None
        if self.began is not None:
            source = names.index(self.began.name)
            order = cast(SingleOrder, self.sources.rows[source].order(self.began.shuffle, seed))
            plain = PlainStart(source, order, phases[1].start if phases[1:] else MAX_POSITION)
        sources = [Source(name, len(own), own.block_rows > 1) for name, own in self.sources.items()]
        sequences = Sequences(sources, seed if shuffle else None, block_rows, plain)
        blend = MixtureOrder if self.endless else FiniteOrder
        return blend(sequences, phases, lanes=lanes.count, block_rows=block_rows)

    @property
    def _began(self) -> list[Any] | None:
        return None if self.began is None else [self.began.name, self.began.shuffle_record]

    def identity(self) -> dict[str, Any]:
        """A source's line has its weight in each phase, and what it does not share with all."""
        own = {name: rows.identity() for name, rows in self.sources.items()}
        shared = {
            key: value
            for key, value in own[self.sources.names[0]].items()
            if all(key in other and other[key] == value for other in own.values())
        }
        began = {"began": self._began} if self.began else {}
        return began | {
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
        if saved.get("began") != self._began:
            return 0
        return first_difference(saved_schedule(saved), self.schedule)

    def blend_differences(self, saved: dict[str, Any], position: int) -> list[str]:
        if saved["rows"] != "mix":
            return [f"it was on {saved['rows']}, not a mixture"]
        if ("passes" in saved) == self.endless:
            was, now = ("passes", "weights") if self.endless else ("weights", "passes")
            return [f"the mixture had {was} and now has {now} (to change over, see st.unseen)"]
        if saved["seq_len"] != self.seq_len:
            return [f"seq_len was {saved['seq_len']} and is now {self.seq_len}"]
        lines, schedule = saved["sources"], saved_schedule(saved)
        current = dict(self.sources.items())
        used = set().union(*before(schedule, position).values())
        if gone := sorted(used - set(current)):
            advice = f", and to stop using a source give it weight 0 from position {position} on"
            return [
                f"the run drew on {name_some(gone)}, which the mixture now lacks (keep the same "
                f"names{advice if self.endless else ''})"
            ]
        found = past_differences(schedule, self.schedule, position, current) if self.endless else []
        for name in sorted(current.keys() & (used or schedule[0].keys())):
            changes = current[name].differences(saved["shared"] | lines[name][1], position)
            found += [f"in the source {name!r}, {change}" for change in changes]
        return found[:10]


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


@dataclass(frozen=True, eq=False)
class MixtureSlice(RowSlice):
    """A stretch of a mixture's unshuffled stream: fixed, finite rows that hold its blend."""

    whole: Mixture

    @cached_property
    def _stream(self) -> Blend:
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
        if not (found or self.whole.endless) and self.whole.first_change(saved) is not None:
            found = ["the passes differ"]
        return found + _slice_differences(saved, [self.start, self.stop])


def saved_schedule(saved: dict[str, Any]) -> Schedule:
    return {
        start: {name: line[0][phase] for name, line in saved["sources"].items() if line[0][phase]}
        for phase, start in enumerate(saved["phases"])
    }


def _slice_differences(saved: dict[str, Any], current: list[int] | None) -> list[str]:
    was = saved.get("row_slice")
    return [] if was == current else [f"row_slice was {was} and is now {current}"]
