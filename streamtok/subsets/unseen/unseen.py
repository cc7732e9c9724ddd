"""`unseen`: checks a state against its rows, and gathers what each source has left."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from streamtok.compat import unseen_v1
from streamtok.corpus import Corpus
from streamtok.errors import CheckpointError, DataError, name_some
from streamtok.order import Order
from streamtok.order.remainder import RowSet
from streamtok.pipeline import state
from streamtok.rows import Rows
from streamtok.rows.saved_run import shuffle_from
from streamtok.subsets.unseen.leftovers import leftovers
from streamtok.subsets.unseen.overlaps import refuse_overlaps

_log = logging.getLogger("streamtok")


@dataclass(frozen=True)
class Unseen:
    """The tokens that a run has not trained on. Rows that were not mixed are named `"corpus"`.

    Attributes:
        corpora: What is left of each source. One that has finished an epoch is absent.
        weights: The weight of each of those at the checkpoint, which `mix` gives it by default.
        lost_tokens: For every source, the targets that are neither trained on, skipped nor left.
    """

    corpora: dict[str, Corpus]
    weights: dict[str, int]
    lost_tokens: dict[str, int]

    @property
    def corpus(self) -> Corpus:
        """What is left, where the run had one source."""
        if len(self.lost_tokens) > 1:
            raise ValueError("The run was on a mixture. Use .corpora, which has each source's.")
        return next(iter(self.corpora.values()))


def unseen(rows: Rows, state_dict: Mapping[str, Any]) -> Unseen:
    """Return what a run has not trained on, to go on at another `seq_len` or with other rows.

    Every target that was in no row so far, and is in no skipped step, is left. What is left is
    joined end to end. Each join is a document's edge, and `loss_mask` is false there. No token is
    read or copied.

    Args:
        rows: The windows, documents, packed rows or mixture that the run was on.
        state_dict: Its pipeline's state.

    Raises:
        CheckpointError: If the state is from other rows.
        DataError: If nothing is left.
    """
    _check_rows(rows)
    rows, order, saved = _run_of(rows, state.decode(state_dict))
    if rows.is_mixed:
        refuse_overlaps({part.label: part.rows for part in rows.parts})
    if saved.version == 1 and unseen_v1.applies(rows, saved):
        left = unseen_v1.leftovers(rows, order, saved)
    else:
        left = _leftovers(rows, order, saved)
    result = Unseen({}, {}, {})
    for part, weight in zip(rows.blended, rows.weights_at(saved.position), strict=True):
        corpus, result.lost_tokens[part.label] = left[part.label]
        if corpus:
            result.corpora[part.label], result.weights[part.label] = corpus, weight
    _report(result, saved.position)
    return result


def _check_rows(rows: object) -> None:
    if not isinstance(rows, Rows):
        raise TypeError(
            f"unseen takes the rows that the run was on, not {type(rows).__name__}: "
            "unseen(pipeline.rows, pipeline.state_dict())."
        )
    is_cut_from_mixture = any(part.rows.is_mixed for part in rows.blended)
    if is_cut_from_mixture or not rows.corpora or rows.layout.lines > 1:
        raise TypeError(
            "unseen needs a run on windows, documents or packed rows, or a whole mixture of them."
        )


def _run_of(rows: Rows, saved: state.State) -> tuple[Rows, Order, state.State]:
    """Return the rows with the run's past, their order, and the state in their terms."""
    shuffle = shuffle_from(saved.shuffle)
    if shuffle == "shards" and rows.is_mixed:
        shuffle = False
    rows, saved, differences = rows.continuing(saved, shuffle)
    changed = None if differences or saved.version == 1 else rows.first_change(saved.rows)
    if changed is not None and any(stop > changed for _, stop in saved.timeline.skips):
        differences = [f"it skips steps after position {changed}, where the weights now differ"]
    if differences:
        raise CheckpointError(
            f"The state is from other rows: {'; '.join(differences)}. Pass unseen the rows as "
            "that run had them, and build the new ones from what it returns."
        )
    return rows, rows.order(shuffle, saved.seed), saved


def _leftovers(
    rows: Rows, order: Order, saved: state.State
) -> dict[str, tuple[Corpus | None, int]]:
    """Return what is left of each source, and how many tokens are lost."""
    found: dict[str, tuple[Corpus | None, int]] = {}
    for part, weight, served, unserved in zip(
        rows.blended,
        rows.weights_at(saved.position),
        rows.served(order, saved.position),
        rows.unserved(order, saved.timeline, saved.position),
        strict=True,
    ):
        # The tokens of a dropped row are in other rows once the windows have shifted.
        has_shifted = part.rows.shift_limit and served > len(part.rows)
        run = (part.label, saved.seed, saved.shuffle, saved.rows.get("began"))
        corpus, lost = leftovers(part.rows, RowSet() if has_shifted else unserved, run)
        if corpus is not None and rows.is_mixed:
            corpus = replace(corpus, weight=weight)
        found[part.label] = corpus, lost
    return found


def _report(found: Unseen, position: int) -> None:
    lost = sum(found.lost_tokens.values())
    if not found.corpora:
        raise DataError(
            f"Nothing is left unseen at position {position:,}"
            f"{f', bar {lost:,} tokens that cannot be kept' if lost else ''}. Use an earlier "
            "checkpoint or new data."
        )
    empty = [name for name in found.lost_tokens if name not in found.corpora]
    _log.log(
        logging.WARNING if lost or empty else logging.INFO,
        "%s tokens are unseen.%s%s",
        f"{sum(map(len, found.corpora.values())):,}",
        f" Another {lost:,} are lost." if lost else "",
        f" Nothing is left of {name_some(empty)}." if empty else "",
    )
