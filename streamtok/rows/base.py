"""The seam between row types and the engine.

Rows turn row numbers into spans of tokens, and have a layout that says how to label those.
"""

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from streamtok.corpus import Corpus, data_differences
from streamtok.order import Indices, Lanes, Order, Shuffle, Timeline
from streamtok.order.balancing import Balancing
from streamtok.order.orders import ExactOrder, FileOrder, LaneOrder, ShardOrder, SingleOrder
from streamtok.order.remainder import RowSet, plain_remainder
from streamtok.rows.layout import Layout, Spans
from streamtok.rows.text import row_text
from streamtok.storage import Session, with_session


@dataclass(frozen=True)
class SavedRun:
    """What rows must know of a saved run, to say whether it can go on with them."""

    step: int
    timeline: Timeline
    seed: int
    shuffle: Any
    """As `Rows.shuffle_record` gives it."""
    rows: dict[str, Any]
    """The identity of the rows."""
    muted: dict[str, str] = field(default_factory=dict, kw_only=True)
    """As `muted_records` gives it. No row depends on it."""

    @property
    def position(self) -> int:
        return self.timeline.position(self.step)


Saved = TypeVar("Saved", bound=SavedRun)


class Part(NamedTuple):
    """A source of a mixture, or with no name, rows that are not one."""

    name: str | None
    rows: "Rows"
    first_row: int = 0
    """Where its rows start among those of the mixture."""

    @property
    def label(self) -> str:
        return "corpus" if self.name is None else self.name


class Rows(ABC):
    """Training examples, numbered from 0, for a `Pipeline` to deliver.

    All rows have `len()`, pickle, and can be sliced: `rows[a:b]` is rows too.
    """

    num_rows: int
    corpora: Sequence[Corpus]
    """The corpora that spans point into."""
    layout: Layout
    max_row_tokens: int
    """The most tokens that the spans of one row hold together."""
    mean_row_tokens: int
    """About how many tokens each row adds to a block of its neighbours."""
    block_rows: int
    """How many consecutive rows make a block by default. Checkpoints depend on it."""
    shift_limit = 0
    """If not 0, each epoch moves the spans on by fewer tokens than this."""
    balancing: Balancing | None = None
    """What to deal these rows by, if their spans are their documents. Ask a mixture's parts."""
    is_mixed = False
    endless = False
    """Whether a pipeline runs on for ever, whatever its `repeat`."""
    weight_changes: Sequence[int] = ()
    """The positions at which `weights_at` changes."""

    def __len__(self) -> int:
        return self.num_rows

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} rows)"

    def __getitem__(self, rows: slice) -> "Rows":
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("Rows take a slice with no step, such as rows[:100].")
        kept = range(len(self))[rows]
        return self if len(kept) == len(self) else self._slice(kept.start, kept.start + len(kept))

    def _slice(self, start: int, stop: int) -> "Rows":
        return RowSlice(self, start, stop)

    def text(self, n: int, tokenizer: Any = None) -> str:
        """Return row `n`, unshuffled, with `learnt` in the margin of what the loss covers.

        `tokenizer` is as for `tokenize`, and by default the corpus's own. With none, ids are shown.
        Line breaks and other control characters in the text are shown as escapes.
        """
        if not self.corpora:
            raise TypeError("Records have no text to show. Look at the dataset's own item.")
        if not -len(self) <= n < len(self):
            raise IndexError(f"There is no row {n:,}: there are {len(self):,}.")
        spans = with_session(partial(self[n:][:1].spans, rows=np.zeros(1, np.int64)))
        return row_text(spans, self.corpora, self.layout, tokenizer)

    @abstractmethod
    async def spans(self, session: Session, rows: Indices) -> Spans:
        """Say where these rows lie. This may consult an index, but reads no tokens."""

    def rows_near(self, token: int) -> range:
        """Return a few rows, among them all that hold a token. Ask a mixture's parts."""
        raise NotImplementedError

    # What they are made of. Only mixtures answer otherwise.

    @property
    def parts(self) -> Sequence[Part]:
        """The rows that read each of `corpora`."""
        return [Part(None, self)]

    @property
    def blended(self) -> Sequence[Part]:
        """The rows that go through epochs of their own, in the order that they were given."""
        return [Part(None, self)]

    def in_parts(self, rows: Indices) -> list[tuple[str | None, int]]:
        """Return the name of each row's part, and its number there."""
        parts = self.parts
        firsts = np.array([part.first_row for part in parts])
        found = firsts.searchsorted(rows, "right") - 1
        numbers = (rows - firsts[found]).tolist()
        return [(parts[nth].name, number) for nth, number in zip(found, numbers, strict=True)]

    def numbers_of(self, row: int) -> list[int]:
        """Return which of these rows are a row of `parts`, counted through all of those."""
        return [row]

    def each_row_once(self) -> "Rows":
        """Return rows whose length and numbers are those of `blended` together."""
        return self

    def in_one_pass(self) -> "Rows":
        """Return a mixture that was given no weights as one with `passes=1`. Other rows stay."""
        return self

    def weights_at(self, position: int) -> list[int]:
        """Return the weight of each of `blended` at a position."""
        return [1]

    def served(self, order: Order, position: int) -> Indices:
        """Return how many rows each of `blended` has served before a position."""
        return np.array([position])

    def unserved(
        self, order: Order, timeline: Timeline, position: int, *, current: bool
    ) -> list[RowSet]:
        """Return what each of `blended` has still to serve of its first or its `current` epoch."""
        epoch = position // len(self) if current else 0
        return [plain_remainder(cast(SingleOrder, order), timeline, position, epoch)]

    # In which order

    def shard_edges(self) -> Indices:
        """Return the first row that starts in each shard, then the number of rows."""
        raise ValueError(f'shuffle="shards" does not apply to {type(self).__name__.lower()}.')

    def order(self, shuffle: Shuffle, seed: int) -> Order:
        if isinstance(shuffle, Lanes):
            block_rows = shuffle.block_rows or self.block_rows
            if block_rows > 1:
                return LaneOrder(len(self), seed, lanes=shuffle.count, block_rows=block_rows)
        if shuffle == "shards":
            return ShardOrder(self.shard_edges(), seed)
        return ExactOrder(len(self), seed) if shuffle else FileOrder(len(self))

    # What a checkpoint records

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return, as small plain JSON, all that decides which tokens each row holds.

        A corpus's fingerprint goes under `"data"`.
        """

    def shuffle_record(self, shuffle: Shuffle) -> Any:
        """Return a shuffle as a state holds it, with all that it takes from the rows."""
        if isinstance(shuffle, Lanes):
            return {"lanes": shuffle.count, "block_rows": shuffle.block_rows or self.block_rows}
        return {"shards": checksum(self.shard_edges().tolist())} if shuffle == "shards" else shuffle

    def continuing(self, saved: Saved, shuffle: Shuffle) -> tuple["Rows", Saved, list[str]]:
        """Return the rows with a run's past, the run in their terms, and what stands in the way."""
        differences = self.differences(saved.rows, saved.position)
        if saved.shuffle != (record := self.shuffle_record(shuffle)):
            differences.append(f"shuffle was {saved.shuffle} and is now {record}")
        return self, saved, differences

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        """Say why a run on rows with the `saved` identity cannot go on here from `position`."""
        current, found = self.identity(), []
        for key in ["rows"] if saved["rows"] != current["rows"] else current | saved:
            was, now = saved.get(key), current.get(key)
            if key == "data":
                found += data_differences(saved[key], current[key], documents="eos_id" in current)
            # Files with no index have no count, and so cannot disagree with a converted copy's.
            elif was != now and not (key == "num_documents" and None in (was, now)):
                found.append(f"{key} was {was!r} and is now {now!r}")
        if "divides_rows" in current and "document_masks" in saved and "divides_rows" not in saved:
            found.append('to resume, pass open_corpus document_index="rows", or False for a .npy')
        return found

    def first_change(self, saved: dict[str, Any]) -> int | None:
        """Return the position from which a run that may go on here is given other rows."""
        return None


class RowSlice(Rows):
    def __init__(self, whole: Rows, start: int, stop: int) -> None:
        self.whole, self.start, self.stop = whole, start, stop
        self.num_rows, self.corpora, self.layout = stop - start, whole.corpora, whole.layout
        self.max_row_tokens, self.mean_row_tokens = whole.max_row_tokens, whole.mean_row_tokens
        self.block_rows, self.shift_limit = whole.block_rows, whole.shift_limit
        self.balancing = whole.balancing

    def _slice(self, start: int, stop: int) -> Rows:
        return self.whole._slice(self.start + start, self.start + stop)

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.whole.spans(session, rows + self.start)

    def rows_near(self, token: int) -> range:
        near = self.whole.rows_near(token)
        return range(max(0, near.start - self.start), min(len(self), near.stop - self.start))

    def shard_edges(self) -> Indices:
        return np.clip(self.whole.shard_edges(), self.start, self.stop) - self.start

    def identity(self) -> dict[str, Any]:
        return self.whole.identity() | {"row_slice": [self.start, self.stop]}


def unsliced(rows: Rows) -> tuple[Rows, int]:
    """Return the rows that these are a slice of, or themselves, and where they start in those."""
    return (rows.whole, rows.start) if type(rows) is RowSlice else (rows, 0)


def shuffle_from(record: Any) -> Shuffle:
    if not isinstance(record, dict):
        return record
    return "shards" if "shards" in record else Lanes(record["lanes"], record["block_rows"])


def checksum(fields: object) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
