"""Which columns of a table hold tokens, loss masks, padding and edges, and how they combine."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError, name_some
from streamtok.formats.options import OpenOptions
from streamtok.formats.support import edges
from streamtok.formats.support.edges import Lists as Lists
from streamtok.formats.support.edges import Offsets, Padded, Way

_TOKENS = ("input_ids", "tokens")
_LABELS = ("labels", "label_ids")
_FIRST_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
"""All that were read when states had version 1."""
_MASKS = (
    *_FIRST_MASKS,
    *("label_ids", "assistant_mask", "assistant_tokens_mask", "completion_masks", "loss_masks"),
    *("label_mask", "labels_mask", "response_mask", "answer_mask", "target_mask"),
)
_IGNORED_LABEL = -100
_EDGES: dict[str, Way] = {
    **dict.fromkeys(("seq_lengths", "seq_lens", "doc_lens"), edges.by_lengths),
    **dict.fromkeys(("position_ids", "input_pos"), edges.by_positions),
    **dict.fromkeys(("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q"), edges.by_offsets),
    **dict.fromkeys(("cu_doc_lens", "seq_start_id", "seq_boundaries"), edges.by_offsets),
}
_EDGES_IF_THEY_FIT: dict[str, Way] = {
    **dict.fromkeys(("sequence_lengths", "document_lengths", "doc_lengths"), edges.by_lengths),
    **dict.fromkeys(("segment_ids", "document_ids", "doc_ids"), edges.by_numbers),
    **dict.fromkeys(("sequence_id", "sequence_ids", "seq_idx"), edges.by_numbers),
}
"""These names have other uses too, such as listing where a row's documents came from."""
_HARMLESS = re.compile(r"token_type_ids|special_tokens_mask|word_ids|(global|decoder)_attention")
_MASK_WORDS = re.compile("mask|weight")
SUGGESTIVE = re.compile(
    "mask|weight|label|loss|target|train|assist|complet|respon|answer|prompt"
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
    attention: str | None
    edges: tuple[str, ...]
    """A document starts wherever one of these says so."""
    others: tuple[str, ...] = field(compare=False)
    """Lists of numbers that may be a mask or edges. `combine` looks at those it is given."""
    finds_masks: bool
    finds_edges: bool

    @classmethod
    def choose(
        cls, url: str, is_list: Mapping[str, bool], options: OpenOptions, numbers: Collection[str]
    ) -> "Columns":
        """Pick from a table's columns by name, given which hold lists, and lists of `numbers`."""
        lists = [name for name in is_list if is_list[name]]
        tokens = options.column or next((name for name in _TOKENS if name in lists), None)
        masks = (options.mask,) if isinstance(options.mask, str) else options.mask or ()
        index = options.document_index
        edge_names: tuple[str, ...] = (index,) if isinstance(index, str) and index != "rows" else ()
        named = {"column": (tokens,), "mask": masks, "document_index": edge_names}
        for argument, names in named.items():
            if absent := [name or "input_ids or tokens" for name in names if name not in lists]:
                raise DataError(
                    f"{url} has no column of lists called {absent[0]}. Its columns are "
                    f"{name_some(list(is_list), 20)}. Name the right one with {argument}=, or run "
                    "`streamtok tokenize` if it holds only text."
                )
        assert tokens is not None
        if options.mask is None:
            found = {role: _companion(tokens, role, is_list) for role in _MASKS}
            for role, name in found.items():
                # A single label is a class. The other names can only mean a mask.
                if name and not is_list[name] and role not in _LABELS:
                    raise _no_mask(url, name, "does not hold a list in each row")
            masks = tuple(name for name in found.values() if name and is_list[name])
        if index is True:
            edge_names = tuple(filter(None, (_companion(tokens, role, lists) for role in _EDGES)))
        attention = _companion(tokens, "attention_mask", lists)
        taken = {tokens, attention, *masks, *edge_names}
        for rival in (name for name in lists if "input_ids" in name and name != tokens):
            roles = ("attention_mask", *_MASKS, *_EDGES, *_EDGES_IF_THEY_FIT)
            taken |= {rival, *(rival.replace("input_ids", role) for role in roles)}
        finds = (options.mask is None, index is True)
        others = [n for n in numbers if any(finds) and n not in taken and not _HARMLESS.search(n)]
        return cls(url, tokens, masks, attention, edge_names, tuple(others), *finds)

    @property
    def names(self) -> list[str]:
        """The columns that `combine` needs."""
        names = [self.tokens, *self.masks, self.attention, *self.edges]
        return list(dict.fromkeys(filter(None, names)))

    def combine(self, table: Mapping[str, Lists]) -> Documents:
        """Turn rows into documents, leaving out their padding."""
        others = {name: table[name] for name in self.others if name in table}
        rows = self._padded(table)
        as_before, ways = {}, self._ways(table, rows)
        for name, way in ways.items():
            if way is edges.by_numbers and (kept := _numbered(name, table[name], rows)) is not None:
                rows, as_before["document_index"] = Padded(rows.lengths, kept), '"rows"'
        tokens = rows.unpadded(table[self.tokens].values)
        if len(tokens) and tokens.min() < 0:
            raise DataError(
                f"Column {self.tokens!r} of {self.url} holds {tokens.min()}, which is not a token "
                "id. Name the column of tokens with column=."
            )

        masks = {n: self._mask(n, rows.unpadded(table[n].values), tokens) for n in self.masks}
        mask = np.logical_and.reduce([*masks.values()]) if masks else None
        if self.finds_masks and mask is not None:
            first = [n for role in _FIRST_MASKS if (n := _companion(self.tokens, role, masks))]
            if not first or (np.logical_and.reduce([masks[name] for name in first]) != mask).any():
                as_before["mask"] = repr(first or False)

        starts = np.empty(0, np.int64)
        for name, way in ways.items():
            if (found := way(table[name], rows)) is not None:
                starts = np.union1d(starts, found)
                others.pop(name, None)
            elif name in self.edges:
                raise _no_edges(self.url, name, f"does not divide the rows of {self.tokens!r}")
        for name, column in others.items():
            self._refuse_if_telling(name, column, rows, mask, starts)
        if len(starts) == 0:
            return Documents(tokens, np.diff(rows.edges), mask, None, (*as_before.items(),))
        as_before["document_index"] = '"rows"'
        lengths = np.diff(np.sort(np.r_[rows.edges, starts]))
        per_row = 1 + np.diff(starts.searchsorted(rows.edges))
        return Documents(tokens, lengths, mask, per_row, (*as_before.items(),))

    def _padded(self, table: Mapping[str, Lists]) -> Padded:
        rows = Padded(table[self.tokens].lengths, None)
        how = f"has rows of other lengths than {self.tokens!r}"
        for name in self.masks:
            if not rows.fits(table[name]):
                raise _no_mask(self.url, name, how)
        if self.attention is None:
            return rows
        if not rows.fits(attention := table[self.attention]):
            raise DataError(
                f"Column {self.attention!r} of {self.url} {how}, so its padding is unknown. Remove "
                "it, or name the tokens that it belongs to with column=."
            )
        return rows if attention.values.all() else Padded(rows.lengths, attention.values != 0)

    def _ways(self, table: Mapping[str, Lists], rows: Padded) -> dict[str, Way]:
        ways = {}
        for role, way in (_EDGES | _EDGES_IF_THEY_FIT).items():
            names = [*self.edges, *(n for n in self.others if self.finds_edges and n in table)]
            if name := _companion(self.tokens, role, names):
                ways[name] = way
        for name in set(self.edges) - ways.keys():
            ways[name] = edges.likely_way(table[name], rows) or edges.fitting_way(table[name], rows)
        # Axolotl and LLaMA-Factory number a row's documents in its attention mask.
        if self.finds_edges and self.attention and table[self.attention].values.max(initial=0) > 1:
            ways[self.attention] = edges.by_numbers
        return ways

    def _mask(self, name: str, values: NDArray[Any], tokens: NDArray[Any]) -> NDArray[np.bool_]:
        if not name.endswith(_LABELS) and ((values == 0) | (values == 1)).all():
            return values != 0
        counted = values != np.int64(_IGNORED_LABEL)
        if (counted & (values != tokens)).any():
            raise _no_mask(
                self.url,
                name,
                f"is neither a mask of 0 and 1 nor a copy of {self.tokens!r} with -100 where there "
                "is no loss (labels must not be shifted)",
            )
        return counted

    def _refuse_if_telling(
        self, name: str, column: Lists, rows: Padded, mask: Any, starts: Offsets
    ) -> None:
        """Refuse an unknown column that looks as if it said more than the known ones do."""
        if rows.fits(column):
            values = rows.unpadded(column.values)
            if len(values) == 0 or values.min() == values.max():
                return
            is_flags = ((values == 0) | (values == 1)).all()
            is_labels = values.min() in (_IGNORED_LABEL, -1) and values.dtype.kind == "i"
            if is_flags or is_labels or _MASK_WORDS.search(name):
                said = values >= 0 if is_labels else values
                if self.finds_masks and not (np.array_equal(said, mask) or np.all(said == 1)):
                    raise DataError(
                        f"Column {name!r} of {self.url} may say which tokens to train on, but its "
                        f"name is not known. If it does (by 1, or by anything but -100), pass "
                        f"mask={name!r}. If not, pass mask={[*self.masks] or False!r}."
                    )
                return
        if self.finds_edges and (way := edges.likely_way(column, rows)):
            found = way(column, rows)
            if found is not None and not np.isin(found, starts).all():
                raise DataError(
                    f"Column {name!r} of {self.url} may say where documents begin inside its rows, "
                    f"but its name is not known. If it does, pass document_index={name!r}. If not, "
                    f"pass document_index={(self.edges or ('rows',))[0]!r}."
                )


def _numbered(name: str, column: Lists, rows: Padded) -> NDArray[np.bool_] | None:
    """Return which tokens have a document's number, if that shows more padding than is known."""
    if not rows.fits(column):
        return None
    kept = column.values >= 0
    if "segment" in name:  # Segment 0 is padding where it follows others.
        counts = np.r_[0, np.cumsum(column.values > 0)]
        firsts = np.repeat(np.cumsum(rows.lengths) - rows.lengths, rows.lengths)
        kept &= (column.values > 0) | (counts[1:] == counts[firsts])
    if rows.unpadded(kept).all():
        return None
    return kept if rows.kept is None else kept & rows.kept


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


def _no_mask(url: str, name: str, how: str) -> DataError:
    return DataError(
        f"Column {name!r} of {url} {how}. Mend or remove it, name another with mask=, or pass "
        "mask=False to train on every token."
    )


def _no_edges(url: str, name: str, how: str) -> DataError:
    return DataError(
        f"Column {name!r} of {url} {how} into documents, as lengths, offsets or positions would. "
        'Mend it, name another with document_index=, or pass document_index="rows" if each row is '
        "one document."
    )
