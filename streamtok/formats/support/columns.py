"""Which columns of a table hold tokens, loss masks, padding and edges, and how they combine.

Columns are known by their names, never by their values. Any other list of integers could be a mask
or edges, so it is an error until the user says what it is.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError, name_some
from streamtok.formats.base import OpenOptions

Offsets: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Kind: TypeAlias = Literal["integers", "floats", "list", "number", "other"]
"""What a column has in each row: a list of integers, of floats or of other things, or one value."""

_IGNORED_LABEL = -100
_TOKENS = ("input_ids", "tokens")
_LABELS = ("labels", "label_ids")
_VERSION_1_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_MASKS = (
    *_VERSION_1_MASKS,
    *("label_ids", "assistant_mask", "assistant_tokens_mask", "completion_masks", "loss_masks"),
    *("label_mask", "labels_mask", "response_mask", "answer_mask", "target_mask"),
)
_PROMPT_LENGTHS = ("prompt_length", "prompt_len", "prompt_lengths", "prompt_lens")
_POSITIONS = ("position_ids", "input_pos")
_EDGES = (
    *("seq_lengths", "seq_lens", "doc_lens", "sequence_lengths", "document_lengths", "doc_lengths"),
    *_POSITIONS,
)
_HARMLESS = re.compile(
    "token_type_ids|special_tokens_mask|word_ids|(global|decoder)_attention|^length$|_grid_thw$"
)
_WEIGHTS = re.compile("mask|weight|loss|label|train")
"""Other lists of floats are embeddings or scores."""
_PLACES = re.compile("len|pos|seg|seq|doc|bound|edge|start|end|offset|cu_|ind(ex|ices)")
_PROMPT_OR_ANSWER = re.compile(
    "(?=.*(prompt|prefix|instruction|answer|response|completion)).*(len|start|offset|tokens|ids)"
)
"""These matter only in a table that has no mask."""
_RENAME = "If it holds documents' edges, turn it into seq_lengths or position_ids"


class Lists(NamedTuple):
    """Some rows of a column of lists."""

    values: NDArray[Any]
    lengths: Offsets

    @property
    def edges(self) -> Offsets:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def only(self, kept: Flags | None) -> "Lists":
        """Leave out the padding. None says that there is none."""
        if kept is None:
            return self
        dropped = np.diff(np.flatnonzero(~kept).searchsorted(self.edges))
        return Lists(self.values[kept], self.lengths - dropped)


class Documents(NamedTuple):
    """Some documents, end to end."""

    tokens: NDArray[Any]
    lengths: Offsets
    mask: Flags | None = None
    per_row: Offsets | None = None
    """How many came from each row of a table, unless that is always one."""
    as_before: tuple[tuple[str, str], ...] = ()
    """The arguments that give what was read when states had version 1, where that differs."""


@dataclass(frozen=True)
class Columns:
    url: str = field(repr=False)
    tokens: str
    masks: tuple[str, ...]
    """A token is trained on if all of these say so."""
    prompt_lengths: tuple[str, ...]
    """Those of `masks` that hold one number a row: how many tokens come before the loss."""
    attention: str | None
    edges: tuple[tuple[str, str], ...]
    """Columns, each with its name in `_EDGES`. A document starts wherever one of them says so."""
    finds_masks: bool
    finds_edges: bool

    @classmethod
    def choose(
        cls, url: str, kinds: Mapping[str, Kind], options: OpenOptions, kept: Collection[str] = ()
    ) -> "Columns":
        """Pick from a table's columns by name. Those that are `kept` as data raise no question."""
        lists = [name for name, kind in kinds.items() if kind not in ("number", "other")]
        scalars = [name for name, kind in kinds.items() if kind == "number"]
        tokens = options.column or next(filter(lists.__contains__, _TOKENS), " or ".join(_TOKENS))
        masks = (options.mask,) if isinstance(options.mask, str) else options.mask or ()
        needed = [tokens, *(name for name in masks if name not in scalars)]
        if options.mask is None:
            found = _companions(tokens, _MASKS, kinds)
            # A single label is a class.
            masks = tuple(name for name in found if name in lists or found[name] not in _LABELS)
            needed += masks
            masks = masks or tuple(_companions(tokens, _PROMPT_LENGTHS, scalars))
        if absent := [name for name in needed if name not in lists]:
            how = f"is missing, or holds no lists. There are {name_some([*kinds], 20)}"
            raise _unusable(url, absent[0], f"{how}. For text, run `streamtok tokenize`")
        index, edge_roles = options.document_index, _companions(tokens, _EDGES, lists)
        if isinstance(index, str) and index not in ("rows", *edge_roles):
            raise _unusable(url, index, f"has no known name. {_RENAME}")
        columns = cls(
            url=url,
            tokens=tokens,
            masks=masks,
            prompt_lengths=tuple(name for name in masks if name in scalars),
            attention=next(iter(_companions(tokens, ["attention_mask"], lists)), None),
            edges=tuple(pair for pair in edge_roles.items() if index in (True, pair[0])),
            finds_masks=options.mask is None,
            finds_edges=index is True,
        )
        known = {*columns.names, *kept, *_usual_names(lists)}
        for name, kind in kinds.items():
            if name not in known and not _HARMLESS.search(name) and columns._doubts(name, kind):
                raise DataError(
                    f"Column {name!r} of {url} may say which tokens to train on, where a prompt "
                    "ends or where documents begin, but its name is not known. If it is a mask, or "
                    f"counts a prompt's tokens, pass mask={name!r}. {_RENAME}. To ignore it, pass "
                    f"mask={[*masks] or False!r}, document_index={[*edge_roles, 'rows'][0]!r}."
                )
        return columns

    @property
    def names(self) -> list[str]:
        """The columns that `combine` needs."""
        names = [self.tokens, *self.masks, self.attention, *dict(self.edges)]
        return list(dict.fromkeys(filter(None, names)))

    def _doubts(self, name: str, kind: Kind) -> bool:
        if _PROMPT_OR_ANSWER.match(name) and not _WEIGHTS.search(name):
            return self.finds_masks and not self.masks and kind in ("integers", "number")
        could_matter = kind == "integers" or (kind == "floats" and _WEIGHTS.search(name))
        # Whoever has said what the mask is need only be asked about likely edges.
        is_open = self.finds_masks or (self.finds_edges and _PLACES.search(name))
        return bool(could_matter and is_open)

    def combine(self, table: Mapping[str, Lists]) -> Documents:
        """Turn rows into documents, leaving out their padding."""
        stored = table[self.tokens]
        for name in filter(None, (self.attention, *self.masks)):
            if name not in self.prompt_lengths and (table[name].lengths != stored.lengths).any():
                raise _unusable(self.url, name, f"has rows of other lengths than {self.tokens!r}")
        kept = None
        if self.attention and not table[self.attention].values.all():
            kept = table[self.attention].values != 0
        rows = stored.only(kept)
        tokens, row_edges = rows.values, rows.edges
        if len(tokens) and (tokens.dtype.kind not in "iu" or tokens.min() < 0):
            raise _unusable(self.url, self.tokens, f"holds {tokens.min()}, which is not a token id")
        starts = self._starts(table, kept, row_edges)
        masks = {
            name: self._after_prompts(name, table[name].values, stored, kept, starts)
            if name in self.prompt_lengths
            else self._mask(name, table[name].only(kept).values, tokens)
            for name in self.masks
        }
        mask = np.logical_and.reduce([*masks.values()]) if masks else None

        as_before = {"document_index": '"rows"'} if len(starts) else {}
        if self.finds_masks and masks:
            old = [*_companions(self.tokens, _VERSION_1_MASKS, masks)]
            if not old or (np.logical_and.reduce([masks[name] for name in old]) != mask).any():
                as_before = {"mask": repr(old or False)} | as_before
        lengths = np.diff(np.sort(np.r_[row_edges, starts]))
        per_row = 1 + np.diff(starts.searchsorted(row_edges)) if len(starts) else None
        return Documents(tokens, lengths, mask, per_row, (*as_before.items(),))

    def _starts(
        self, table: Mapping[str, Lists], kept: Flags | None, row_edges: Offsets
    ) -> Offsets:
        """Return where documents start inside the rows, not counting the padding.

        `row_edges` is where each row starts, then where the last one ends. Each way of finding the
        other starts returns None if its column does not fit the rows.
        """
        ways = {
            name: _by_positions if role in _POSITIONS else _by_lengths for name, role in self.edges
        }
        # Axolotl and LLaMA-Factory number a row's documents in its attention mask.
        if self.finds_edges and self.attention and table[self.attention].values.max(initial=0) > 1:
            ways[self.attention] = _by_numbers
        starts = np.empty(0, np.int64)
        for name, way in ways.items():
            column = table[name]
            has_one_a_token = (column.lengths == table[self.tokens].lengths).all()
            found = way(column.only(kept) if has_one_a_token else column, row_edges)
            if found is None:
                raise _unusable(self.url, name, "does not divide the unpadded rows into documents")
            starts = np.union1d(starts, found)
        return starts

    def _after_prompts(
        self, name: str, counts: NDArray[Any], rows: Lists, kept: Flags | None, starts: Offsets
    ) -> Flags:
        is_after = np.arange(len(rows.values)) >= np.repeat(rows.edges[:-1] + counts, rows.lengths)
        fits = ((counts >= 0) & (counts % 1 == 0) & (counts <= rows.lengths)).all()
        # A count could be meant with or without the padding that lies among those tokens.
        if not fits or len(starts) or (kept is not None and not (kept | is_after).all()):
            how = "does not count a prompt's tokens, in rows neither packed nor padded on the left"
            raise _unusable(self.url, name, how)
        return is_after if kept is None else is_after[kept]

    def _mask(self, name: str, values: NDArray[Any], tokens: NDArray[Any]) -> Flags:
        if not name.endswith(_LABELS) and ((values == 0) | (values == 1)).all():
            return values != 0
        counted = values != np.int64(_IGNORED_LABEL)
        if (counted & (values != tokens)).any():
            how = "is neither a mask of 0 and 1 nor labels, which must not be shifted"
            raise _unusable(self.url, name, f"{how} and have -100 where there is no loss")
        return counted


def _usual_names(lists: list[str]) -> set[str]:
    """Return what goes with any column of tokens, such as rejected_labels, whether used or not."""
    roles = (*_TOKENS, "attention_mask", *_MASKS, *_EDGES)
    of_tokens = [name for name in lists if "input_ids" in name]
    return {name.replace("input_ids", role) for name in ["input_ids", *of_tokens] for role in roles}


def _companions(tokens: str, roles: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Return the columns that play any of `roles` for the column `tokens`, each with its role.

    >>> _companions("chosen_input_ids", ["labels"], ["labels", "chosen_labels"])
    {'chosen_labels': 'labels'}
    """
    found = {}
    for role in roles:
        name = tokens.replace("input_ids", role) if "input_ids" in tokens else role
        # The plain name belongs to the plain input_ids, if the table has that too.
        if name not in names and "input_ids" not in names:
            name = role
        if name in names and name != tokens:
            found[name] = role
    return found


def _unusable(url: str, name: str, how: str) -> DataError:
    return DataError(
        f"Column {name!r} of {url} {how}. Mend or remove it, or name another with column= or "
        'mask=. With mask=False every token is trained on, and with document_index="rows" each '
        "row is one document."
    )


def _by_positions(column: Lists, row_edges: Offsets) -> Offsets | None:
    """
    >>> _by_positions(Lists(np.array([7, 8, 0, 1, 0]), np.array([5])), np.array([0, 5]))
    array([2, 4])
    """
    positions = column.values.astype(np.int64)
    starts = np.setdiff1d(np.flatnonzero(np.diff(positions) != 1) + 1, row_edges)
    is_restart = positions[starts] <= 2  # RoBERTa counts from 2.
    return starts if np.array_equal(column.edges, row_edges) and is_restart.all() else None


def _by_numbers(column: Lists, row_edges: Offsets) -> Offsets | None:
    """Each token has the number of its document, and those rise along a row.

    >>> _by_numbers(Lists(np.array([1, 1, 2, 2, 3]), np.array([5])), np.array([0, 5]))
    array([2, 4])
    """
    numbers = column.values
    starts = np.setdiff1d(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1, row_edges)
    return starts if (numbers[starts] > numbers[starts - 1]).all() else None


def _by_lengths(column: Lists, row_edges: Offsets) -> Offsets | None:
    """
    >>> _by_lengths(Lists(np.array([2, 2, 1]), np.array([3])), np.array([0, 5]))
    array([2, 4])
    """
    ends = np.r_[0, np.cumsum(np.maximum(0, column.values.astype(np.int64)))]  # Less is filling.
    return np.setdiff1d(ends, row_edges) if np.array_equal(ends[column.edges], row_edges) else None
