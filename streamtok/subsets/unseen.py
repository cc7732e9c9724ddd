"""`unseen`: checks a state against its rows, and gathers what each source has left."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from streamtok.compat import unseen_v1
from streamtok.corpus.corpus import Corpus, Handover
from streamtok.errors import CheckpointError, DataError, name_some, nearest
from streamtok.order import Order
from streamtok.order.orders import Blocks
from streamtok.order.remainder import RowSet
from streamtok.pipeline import state
from streamtok.rows import Rows
from streamtok.rows.base import Part, shuffle_from, unsliced
from streamtok.rows.checks import unmuted
from streamtok.rows.windows import Windows, shift_of
from streamtok.space.tokens import TokenSpace
from streamtok.subsets.choosing import with_muted
from streamtok.subsets.leftovers import leftovers

_log = logging.getLogger("streamtok")
_FIRST_STRICT_VERSION = 3
"""A stage that follows an older state may be under way, and must go on as it began."""


@dataclass(frozen=True)
class Unseen:
    """The tokens that a run has not trained on. Rows that were not mixed are named `"corpus"`.

    Attributes:
        corpora: What is left of each source. Without `tokens`, one that has finished an epoch is
            absent.
        weights: The weight of each of those at the checkpoint, which `mix` gives it by default.
        lost_tokens: For every source, the targets that are neither trained on, skipped nor left.
        whole: The sources that had too little left for `tokens`, and so are given whole.
    """

    corpora: dict[str, Corpus]
    weights: dict[str, int]
    lost_tokens: dict[str, int]
    whole: list[str] = field(default_factory=list)

    @property
    def corpus(self) -> Corpus:
        """What is left, where the run had one source."""
        if len(self.lost_tokens) > 1:
            raise ValueError("The run was on a mixture. Use .corpora, which has each source's.")
        return next(iter(self.corpora.values()))


def unseen(
    rows: Rows, state_dict: Mapping[str, Any], *, tokens: float | Mapping[str, float] | None = None
) -> Unseen:
    """Return what a run has not trained on, to go on at another `seq_len` or with other rows.

    Every target that was in no row so far, and is in no skipped step, is left. What is left is
    joined end to end. Each join is a document's edge, and `loss_mask` is false there. No token is
    read or copied.

    Args:
        rows: The windows, documents, packed rows or mixture that the run was on.
        state_dict: Its pipeline's state.
        tokens: How many the next stage will train on: in all, at the checkpoint's weights, or by
            source. Each source then gives the rest of its current epoch, or if that is too little,
            all of itself. Without it, the next stage stops with an error when a source runs out.

    Raises:
        CheckpointError: If the state is from other rows.
        DataError: If nothing is left, or most of what is left would be lost.
    """
    has_tokens = isinstance(rows, Rows) and rows.corpora and rows.layout.lines == 1
    if not has_tokens or any(part.rows.is_mixed for part in rows.blended):
        raise TypeError(
            "unseen takes the rows that the run was on, as in unseen(pipeline.rows, state_dict). "
            "They must be windows, documents or packed rows, or a whole mixture of them."
        )
    rows, order, saved = _run_of(rows, state.decode(state_dict))
    parts = {part.label: part for part in rows.blended}
    weights = dict(zip(parts, rows.weights_at(saved.position), strict=True))
    served = dict(zip(parts, rows.served(order, saved.position).tolist(), strict=True))
    needs = {} if tokens is None else _needs(tokens, weights)
    if not needs and rows.is_mixed:
        _refuse_overlaps({name: part.rows for name, part in parts.items() if served[name]})
    is_strict = bool(needs) or saved.version >= _FIRST_STRICT_VERSION
    changes = [start for start in rows.weight_changes if start > saved.position and is_strict]

    lefts = {}
    if is_as_version_1 := not needs and saved.version == 1 and unseen_v1.applies(rows, saved):
        for source, part in enumerate(rows.parts):
            lefts[part.label] = unseen_v1.leftovers(rows, source, order, saved)
    else:
        unserved = rows.unserved(order, saved.timeline, saved.position, current=bool(needs))
        for (name, part), to_come in zip(parts.items(), unserved, strict=True):
            lefts[name] = _left_of(part, to_come, served[name], saved, is_current=bool(needs))

    found = Unseen({}, {}, {})
    for name, (corpus, lost) in lefts.items():
        whole_source = partial(_whole_source, parts[name].rows, _run_key(parts[name], saved))
        # Its first token is no target, so it must have more than is needed.
        if is_whole := name in needs and len(corpus or ()) <= needs[name]:
            corpus, lost = whole_source(), 0
            found.whole.append(name)
        found.lost_tokens[name] = lost
        if corpus:
            is_remainder = served[name] > 0 or parts[name].rows.corpora[0].handover.is_for_one_pass
            handover = Handover(
                weight=weights[name] if rows.is_mixed and not is_as_version_1 else None,
                next_change=min(changes, default=None),
                is_for_one_pass=is_strict and is_remainder and not (is_whole or needs.get(name)),
                whole_source=None if is_whole else whole_source,
            )
            found.corpora[name] = replace(corpus, handover=handover)
            found.weights[name] = weights[name]
    _report(found, saved.position)
    return found


def _needs(tokens: float | Mapping[str, float], weights: dict[str, int]) -> dict[str, float]:
    """Return how many tokens the next stage takes from each source."""
    for number in tokens.values() if isinstance(tokens, Mapping) else [tokens]:
        is_number = isinstance(number, Real) and not isinstance(number, bool)
        if not (is_number and 0 <= number < math.inf):
            raise ValueError(f"tokens must be a count, or one for each source, not {number!r}.")
    if not isinstance(tokens, Mapping):
        total = sum(weights.values())
        return {name: float(tokens) * weight / total for name, weight in weights.items()}
    if unknown := [str(name) for name in tokens if name not in weights]:
        raise ValueError(f"In tokens, {unknown[0]!r} is no source. {nearest(unknown[0], weights)}")
    return {name: tokens.get(name, 0) for name in weights}


def _run_of(rows: Rows, saved: state.State) -> tuple[Rows, Order, state.State]:
    """Return the rows with the run's past, their order, and the state in their terms."""
    shuffle = shuffle_from(saved.shuffle)
    if shuffle == "shards" and rows.is_mixed:
        shuffle = False
    rows, saved, differences = rows.continuing(saved, shuffle)
    changed = None if differences or saved.version == 1 else rows.first_change(saved.rows)
    if changed is not None and any(stop > changed for _, stop in saved.timeline.skips):
        differences = [f"it skips steps after position {changed}, where the weights now differ"]
    differences = differences or [f"it had muted {document}" for document in unmuted(rows, saved)]
    if differences:
        raise CheckpointError(
            f"The state is from other rows: {'; '.join(differences)}. Pass unseen the rows as "
            "that run had them, and build the new ones from what it returns."
        )
    return rows, rows.order(shuffle, saved.seed), saved


def _run_key(part: Part, saved: state.State) -> tuple[object, ...]:
    return part.label, saved.seed, saved.shuffle, saved.rows.get("began")


def _left_of(
    part: Part, to_come: RowSet, served: int, saved: state.State, *, is_current: bool
) -> tuple[Corpus | None, int]:
    """Return the rest of a source's first epoch or its current one, and how much of it is lost."""
    rows, epoch, run = part.rows, to_come.epoch, _run_key(part, saved)
    if is_current:
        if epoch and _is_remainder(rows.corpora[0]):
            return None, 0
        shift = shift_of(rows, saved.seed, epoch)
        return leftovers(rows, to_come, (*run, epoch) if epoch else run, shift)
    # The tokens of a dropped row are in other rows once the windows have shifted.
    if rows.shift_limit and served > len(rows):
        to_come = RowSet()
    corpus, lost = leftovers(rows, to_come, run)
    if saved.version >= _FIRST_STRICT_VERSION and to_come and lost > len(corpus or ()):
        raise DataError(
            f"The windows of {part.label!r} overlap so much that most unseen tokens ({lost:,}) "
            "would be lost. Pass tokens=, to get the whole source if the rest is too little."
        )
    return corpus, lost


def _whole_source(rows: Rows, run: object) -> Corpus:
    """Return all that some rows draw on. What an earlier slice of rows held out stays out."""
    if unsliced(rows)[0] is not rows:
        return cast(Corpus, leftovers(rows, RowSet([Blocks.run(0, len(rows))]), run)[0])
    source = rows.corpora[0]
    if not _is_remainder(source):
        return source
    assert source.handover.whole_source is not None
    whole = source.handover.whole_source()
    return with_muted(whole, source.muted) if source.muted else whole


def _is_remainder(corpus: Corpus) -> bool:
    """Whether an earlier stage left it. A slice or selection of that is a source of its own."""
    is_narrowed = "slice" in corpus.fingerprint or (corpus.part and corpus.part.bits is not None)
    return corpus.handover.whole_source is not None and not is_narrowed


def _refuse_overlaps(sources: dict[str, Rows]) -> None:
    """Parts of one thing are compared with each other. The first also claims all of that thing."""
    claims: defaultdict[str, list[tuple[int, int, str]]] = defaultdict(list)
    selected: dict[str, NDArray[np.uint8]] = {}
    overlaps: list[str] = []

    def claim(name: str, key: object, start: int, length: int) -> bool:
        """Return whether this is the first claim on `key`."""
        claims[repr(key)].append((start, start + length, name))
        return len(claims[repr(key)]) == 1

    def claim_tokens(name: str, corpus: TokenSpace) -> None:
        while part := corpus.part:
            data = {key: value for key, value in corpus.fingerprint.items() if key != "slice"}
            if not claim(name, data, corpus.slice_start, len(corpus)):
                return
            corpus = part.whole
            if part.bits is not None:
                key = repr((corpus.fingerprint, len(part.bits)))
                if (taken := selected.get(key)) is not None:
                    if (taken & part.bits).any():
                        overlaps.append(f"{name!r} and another selection")
                    selected[key] = taken | part.bits
                    return
                selected[key] = part.bits
        for shard, offset, piece in corpus.pieces(0, len(corpus)):
            # Shards with no file have no name of their own.
            key = corpus.fingerprint["sample"] if shard.url.startswith("<") else shard.url
            claim(name, key, offset, piece.stop - piece.start)

    for name, rows in sources.items():
        (whole, first_row), corpus = unsliced(rows), rows.corpora[0]
        if isinstance(whole, Windows) and rows is not whole:
            # Slices of windows that meet share a token, which is a target only in the first.
            first = first_row * whole.stride + (first_row > 0)
            corpus = corpus[first : (first_row + len(rows) - 1) * whole.stride + whole.seq_len + 1]
        if isinstance(whole, Windows) or claim(name, whole.identity(), first_row, len(rows)):
            claim_tokens(name, corpus)
    for ranges in claims.values():
        for (_, stop, one), (start, _, other) in pairwise(sorted(ranges)):
            if start < stop and one != other:
                overlaps.append(f"{one!r} and {other!r}")
    if overlaps:
        raise DataError(
            f"The source {overlaps[0]} draw on the same tokens, so what is new to one may have "
            "been trained on through the other. Pass tokens= to go on all the same."
        )


def _report(found: Unseen, position: int) -> None:
    lost = sum(found.lost_tokens.values())
    if not found.corpora:
        raise DataError(
            f"Nothing is left unseen at position {position:,}, and {lost:,} tokens are lost. Pass "
            "tokens= to go on into another epoch, or use an earlier checkpoint or new data."
        )
    empty = [name for name in found.lost_tokens if name not in found.corpora]
    text = f"{sum(map(len, found.corpora.values())):,} tokens are left."
    text += f" That includes the whole of {name_some(found.whole)}." if found.whole else ""
    text += f" Another {lost:,} are lost." if lost else ""
    text += f" Nothing is left of {name_some(empty)}, which tokens= would keep." if empty else ""
    _log.log(logging.WARNING if lost or empty else logging.INFO, "%s", text)
