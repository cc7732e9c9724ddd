"""Which columns of a table hold tokens, loss masks, padding and edges, and how they combine.

Columns are known by their names. Another that could be a mask or edges is an error, until the
user says what it is.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError, name_some
from streamtok.formats.options import OpenOptions
from streamtok.formats.support import edges
from streamtok.formats.support.edges import Lists as Lists
from streamtok.formats.support.edges import Offsets, Padded, Way

Kind: TypeAlias = Literal["numbers", "list", "number", "other"]
"""What a column has in each row. A "list" is read only if its name is known or given."""

RULES_VERSION = 2
"""Part of a decoded table's name in the cache, so that a copy made by other rules is not used."""
IGNORED_LABEL = -100

_TOKENS = ("input_ids", "tokens")
_LABELS = ("labels", "label_ids")
_VERSION_1_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_MASKS = (
    *_VERSION_1_MASKS,
    *("label_ids", "assistant_mask", "assistant_tokens_mask", "completion_masks", "loss_masks"),
    *("label_mask", "labels_mask", "response_mask", "answer_mask", "target_mask"),
)
_PROMPT_LENGTHS = ("prompt_length", "prompt_len", "prompt_lengths", "prompt_lens")
_EDGES: dict[str, Way] = {
    **dict.fromkeys(("seq_lengths", "seq_lens", "doc_lens"), edges.by_lengths),
    **dict.fromkeys(("sequence_lengths", "document_lengths", "doc_lengths"), edges.by_lengths),
    **dict.fromkeys(("position_ids", "input_pos"), edges.by_positions),
    **dict.fromkeys(("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q"), edges.by_offsets),
    **dict.fromkeys(("cu_doc_lens", "seq_start_id", "seq_boundaries"), edges.by_offsets),
}
_NUMBERINGS = ("segment_ids", "document_ids", "doc_ids", "sequence_id", "sequence_ids", "seq_idx")
"""Edges if they have a value for each token. Otherwise they list where documents came from."""
_HARMLESS = re.compile(r"token_type_ids|special_tokens_mask|word_ids|(global|decoder)_attention")
_ABOUT_LOSS = re.compile("mask|weight|prompt|prefix|instruction|answer|response|completion")
_ABOUT_PLACES = re.compile("len|start|offset|tokens")
SUGGESTIVE = re.compile(
    f"{_ABOUT_LOSS.pattern}|label|loss|target|train|assist"
    "|len|pos|seg|seq|doc|bound|edge|start|end|offset|cu_"
)
"""Where reading every column would cost much, these names are worth a look."""


class Documents(NamedTuple):
    """Some documents, end to end."""

    tokens: NDArray[Any]
    lengths: Offsets
    mask: NDArray[np.bool_] | None = None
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
    edges: tuple[str, ...]
    """A document starts wherever one of these says so."""
    others: tuple[str, ...] = field(compare=False)
    """Lists of numbers that may be a mask or edges. `combine` looks at those it is given."""
    finds_masks: bool
    finds_edges: bool

    @classmethod
    def choose(
        cls, url: str, kinds: Mapping[str, Kind], options: OpenOptions, kept: Collection[str] = ()
    ) -> "Columns":
        """Pick from a table's columns by name. Those that are `kept` as data raise no question."""
        lists = [name for name, kind in kinds.items() if kind in ("numbers", "list")]
        scalars = [name for name, kind in kinds.items() if kind == "number"]

        def require(argument: str, names: Collection[str], among: list[str]) -> None:
            if absent := [name for name in names if name not in among]:
                raise DataError(
                    f"{url} has no column of lists called {absent[0]}. Its columns are "
                    f"{name_some(list(kinds), 20)}. Name the right one with {argument}=, or run "
                    "`streamtok tokenize` if it holds only text."
                )

        tokens = options.column or next(filter(lists.__contains__, _TOKENS), " or ".join(_TOKENS))
        require("column", [tokens], lists)

        finds_masks, finds_edges = options.mask is None, options.document_index is True
        masks = (options.mask,) if isinstance(options.mask, str) else options.mask or ()
        require("mask", masks, lists + scalars)
        if finds_masks:
            masks = _known_masks(url, tokens, kinds) or _companions(
                tokens, _PROMPT_LENGTHS, scalars
            )
        if finds_masks and not masks:
            _refuse_unknown_counts(url, [name for name in scalars if name not in kept])

        edge_names = _companions(tokens, _EDGES, lists) if finds_edges else ()
        if isinstance(options.document_index, str) and options.document_index != "rows":
            edge_names = (options.document_index,)
            require("document_index", edge_names, lists)

        attention = _companion(tokens, "attention_mask", lists)
        known = {tokens, attention, *masks, *edge_names, *_of_other_tokens(tokens, lists)}
        unknown = [name for name in lists if name not in known and not _HARMLESS.search(name)]
        others = [name for name in unknown if kinds[name] == "numbers" and name not in kept]
        return cls(
            url=url,
            tokens=tokens,
            masks=masks,
            prompt_lengths=tuple(name for name in masks if name in scalars),
            attention=attention,
            edges=edge_names,
            others=tuple(others) if finds_masks or finds_edges else (),
            finds_masks=finds_masks,
            finds_edges=finds_edges,
        )

    @property
    def names(self) -> list[str]:
        """The columns that `combine` needs."""
        names = [self.tokens, *self.masks, self.attention, *self.edges]
        return list(dict.fromkeys(filter(None, names)))

    def combine(self, table: Mapping[str, Lists]) -> Documents:
        """Turn rows into documents, leaving out their padding."""
        attended = self._attended(table)
        ways = self._ways(table, attended)
        rows = attended
        for name in (name for name, way in ways.items() if way is edges.by_numbers):
            rows = edges.without_unnumbered(table[name], rows, zero_is_padding="segment" in name)
        tokens = rows.unpadded(table[self.tokens].values)
        if len(tokens) and tokens.min() < 0:
            raise DataError(
                f"Column {self.tokens!r} of {self.url} holds {tokens.min()}, which is not a token "
                "id. Name the column of tokens with column=."
            )

        starts = np.empty(0, np.int64)
        for name, way in ways.items():
            starts = np.union1d(starts, self._starts(name, way(table[name], rows)))
        masks = {name: self._mask(name, table[name], rows, tokens, starts) for name in self.masks}
        mask = np.logical_and.reduce([*masks.values()]) if masks else None
        explained = {*ways, *_companions(self.tokens, _NUMBERINGS, self.others)}
        for name in self.others:
            if name in table and name not in explained:
                self._refuse_unknown(name, table[name], rows)

        as_before = self._version_1_mask(masks)
        if len(starts) or rows is not attended:
            as_before["document_index"] = '"rows"'
        lengths = np.diff(np.sort(np.r_[rows.edges, starts]))
        per_row = 1 + np.diff(starts.searchsorted(rows.edges)) if len(starts) else None
        return Documents(tokens, lengths, mask, per_row, (*as_before.items(),))

    def _version_1_mask(self, masks: dict[str, NDArray[np.bool_]]) -> dict[str, str]:
        """Return the argument that gives the mask which states of version 1 had, if it differs."""
        if not (self.finds_masks and masks):
            return {}
        old = [*_companions(self.tokens, _VERSION_1_MASKS, masks)]
        was, now = (np.logical_and.reduce([masks[n] for n in names]) for names in (old, masks))
        return {} if old and (was == now).all() else {"mask": repr(old or False)}

    def _attended(self, table: Mapping[str, Lists]) -> Padded:
        rows = Padded(table[self.tokens].lengths, None)
        if self.attention is None:
            return rows
        if not rows.fits(attention := table[self.attention]):
            raise DataError(
                f"Column {self.attention!r} of {self.url} has rows of other lengths than "
                f"{self.tokens!r}, so its padding is unknown. Remove it, or name the tokens that "
                "it belongs to with column=."
            )
        return rows if attention.values.all() else Padded(rows.lengths, attention.values != 0)

    def _ways(self, table: Mapping[str, Lists], rows: Padded) -> dict[str, Way]:
        """Return how to read each column that holds edges."""
        ways = {}
        for name in self.edges:
            role = next((role for role in _EDGES if _companion(self.tokens, role, [name])), None)
            ways[name] = _EDGES[role] if role else edges.plainest_way(table[name], rows)
        candidates = [*self.edges, *(self.others if self.finds_edges else ())]
        for name in _companions(self.tokens, _NUMBERINGS, candidates):
            if name in table and rows.fits(table[name]):
                ways[name] = edges.by_numbers
        # Axolotl and LLaMA-Factory number a row's documents in its attention mask.
        if self.finds_edges and self.attention and table[self.attention].values.max(initial=0) > 1:
            ways[self.attention] = edges.by_numbers
        return ways

    def _starts(self, name: str, found: Offsets | None) -> Offsets:
        if found is None:
            raise DataError(
                f"Column {name!r} of {self.url} does not divide the rows of {self.tokens!r} into "
                "documents, as lengths, offsets or positions would. Mend it, name another with "
                'document_index=, or pass document_index="rows" if each row is one document.'
            )
        return found

    def _mask(
        self, name: str, column: Lists, rows: Padded, tokens: NDArray[Any], starts: Offsets
    ) -> NDArray[np.bool_]:
        if name in self.prompt_lengths:
            if len(starts) or (mask := rows.after_first(column.values)) is None:
                raise _no_mask(
                    self.url,
                    name,
                    "does not count the tokens of a prompt at the start of each row: it is too "
                    "large, or the rows are packed or padded on the left",
                )
            return mask
        if not rows.fits(column):
            raise _no_mask(self.url, name, f"has rows of other lengths than {self.tokens!r}")
        values = rows.unpadded(column.values)
        if not name.endswith(_LABELS) and _are_flags(values):
            return values != 0
        counted = values != np.int64(IGNORED_LABEL)
        if (counted & (values != tokens)).any():
            raise _no_mask(
                self.url,
                name,
                f"is neither a mask of 0 and 1 nor a copy of {self.tokens!r} with -100 where there "
                "is no loss (labels must not be shifted)",
            )
        return counted

    def _refuse_unknown(self, name: str, column: Lists, rows: Padded) -> None:
        values = column.values
        if len(values) == 0:
            return
        is_like_mask = _are_flags(values) or values.min() in (IGNORED_LABEL, -1)
        if _ABOUT_LOSS.search(name) or (rows.fits(column) and is_like_mask):
            if self.finds_masks:
                raise DataError(
                    f"Column {name!r} of {self.url} may say which tokens to train on, but its "
                    f"name is not known. If it does (by 1, or by anything but -100), pass "
                    f"mask={name!r}. If not, pass mask={[*self.masks] or False!r}."
                )
        elif self.finds_edges and edges.could_divide(column, rows):
            raise DataError(
                f"Column {name!r} of {self.url} may say where documents begin inside its rows, "
                f"but its name is not known. If it does, pass document_index={name!r}. If not, "
                f"pass document_index={(self.edges or ('rows',))[0]!r}."
            )


def _known_masks(url: str, tokens: str, kinds: Mapping[str, Kind]) -> tuple[str, ...]:
    masks = []
    for name in _companions(tokens, _MASKS, kinds):
        if kinds[name] in ("numbers", "list"):
            masks.append(name)
        elif name not in _companions(tokens, _LABELS, kinds):  # A single label is a class.
            raise _no_mask(url, name, "does not hold a list in each row")
    return tuple(masks)


def _refuse_unknown_counts(url: str, scalars: list[str]) -> None:
    for name in scalars:
        if _ABOUT_LOSS.search(name) and _ABOUT_PLACES.search(name):
            raise DataError(
                f"Column {name!r} of {url} may say where a prompt ends, but its name is not known. "
                f"If it counts the tokens that get no loss at a row's start, pass mask={name!r}. "
                "To train on every token, pass mask=False."
            )


def _of_other_tokens(tokens: str, lists: list[str]) -> set[str]:
    """Return the other columns of tokens, such as rejected_input_ids, and those that they have."""
    rivals = [name for name in lists if "input_ids" in name and name != tokens]
    roles = ("input_ids", "attention_mask", *_MASKS, *_EDGES, *_NUMBERINGS)
    return {rival.replace("input_ids", role) for rival in rivals for role in roles}


def _companions(tokens: str, roles: Collection[str], names: Collection[str]) -> tuple[str, ...]:
    return tuple(filter(None, (_companion(tokens, role, names) for role in roles)))


def _companion(tokens: str, role: str, names: Collection[str]) -> str | None:
    """Return the column that plays `role` for the column `tokens`, if there is one.

    >>> _companion("chosen_input_ids", "labels", ["labels", "chosen_labels"])
    'chosen_labels'
    """
    choices = [role]
    if "input_ids" in tokens:
        # The plain name belongs to the plain input_ids, if the table has that too.
        choices = [tokens.replace("input_ids", role), *([] if "input_ids" in names else choices)]
    return next((name for name in choices if name in names and name != tokens), None)


def _are_flags(values: NDArray[Any]) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _no_mask(url: str, name: str, how: str) -> DataError:
    return DataError(
        f"Column {name!r} of {url} {how}. Mend or remove it, name another with mask=, or pass "
        "mask=False to train on every token."
    )
