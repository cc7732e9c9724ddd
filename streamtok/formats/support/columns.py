"""Which columns of a table hold tokens, loss masks and padding, and how they combine."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError, name_some
from streamtok.formats.options import OpenOptions

_TOKENS = ("input_ids", "tokens")
_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_IGNORED_LABEL = -100


class Lists(NamedTuple):
    """Some rows of a column of lists."""

    values: NDArray[Any]
    lengths: NDArray[np.int64]


class Documents(NamedTuple):
    """Some documents, end to end."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int64]
    mask: NDArray[np.bool_] | None = None


@dataclass(frozen=True)
class Columns:
    url: str
    tokens: str
    masks: tuple[str, ...]
    """A token is trained on if all of these say so."""
    attention: str | None

    @classmethod
    def choose(cls, url: str, is_list: Mapping[str, bool], options: OpenOptions) -> "Columns":
        """Pick from a table's columns by name, given which of them hold a list in each row."""
        lists = [name for name in is_list if is_list[name]]
        tokens = options.column or next((name for name in _TOKENS if name in lists), None)
        for argument, name in (("column", tokens), ("mask", options.mask)):
            if name not in lists and (name or argument == "column"):
                raise DataError(
                    f"{url} has no column of lists called {name or 'input_ids or tokens'}. Its "
                    f"columns are {name_some(list(is_list), 20)}. Name the right one with "
                    f"{argument}=, or run `streamtok tokenize` if it holds only text."
                )
        assert tokens is not None
        masks: tuple[str, ...] = (options.mask,) if options.mask else ()
        if options.mask is None:
            found = {role: _companion(tokens, role, is_list) for role in _MASKS}
            for role, name in found.items():
                # A single label is a class. The other names can only mean a mask.
                if name and not is_list[name] and role != "labels":
                    raise _misfit(url, name, "does not hold a list in each row")
            masks = tuple(name for name in found.values() if name and is_list[name])
        attention = _companion(tokens, "attention_mask", is_list)
        return cls(url, tokens, masks, attention if attention in lists else None)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.tokens, *self.masks, self.attention])))

    def combine(self, rows: Mapping[str, Lists]) -> Documents:
        """Turn rows into documents, leaving out their padding."""
        tokens, lengths = rows[self.tokens]
        for name in self.names[1:]:
            if not np.array_equal(rows[name].lengths, lengths):
                how = f"has rows of other lengths than {self.tokens!r}"
                if name in self.masks:
                    raise _misfit(self.url, name, how)
                raise DataError(
                    f"Column {name!r} of {self.url} {how}, so its padding is unknown. Remove it, "
                    "or name the tokens that it belongs to with column=."
                )
        kept: slice | NDArray[np.bool_] = slice(None)
        if self.attention is not None and not rows[self.attention].values.all():
            kept = rows[self.attention].values != 0
            padding = np.searchsorted(np.flatnonzero(~kept), np.cumsum(lengths))
            tokens, lengths = tokens[kept], lengths - np.diff(padding, prepend=0)
        if len(tokens) and tokens.min() < 0:
            raise DataError(
                f"Column {self.tokens!r} of {self.url} holds {tokens.min()}, which is not a token "
                "id. Name the column of tokens with column=."
            )
        masks = [self._mask(name, rows[name].values[kept], tokens) for name in self.masks]
        return Documents(tokens, lengths, np.logical_and.reduce(masks) if masks else None)

    def _mask(self, name: str, values: NDArray[Any], tokens: NDArray[Any]) -> NDArray[np.bool_]:
        if not name.endswith("labels") and ((values == 0) | (values == 1)).all():
            return values != 0
        counted = values != np.int64(_IGNORED_LABEL)
        if (counted & (values != tokens)).any():
            raise _misfit(
                self.url,
                name,
                f"is neither a mask of 0 and 1 nor a copy of {self.tokens!r} with -100 where there "
                "is no loss (labels must not be shifted)",
            )
        return counted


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


def _misfit(url: str, name: str, how: str) -> DataError:
    return DataError(
        f"Column {name!r} of {url} {how}. Mend or remove it, name another with mask=, or pass "
        "mask=False to train on every token."
    )
