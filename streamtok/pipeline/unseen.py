"""What a run has not trained on, as corpora for its next stage."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from streamtok.corpus import Corpus
from streamtok.errors import CheckpointError, DataError, name_some
from streamtok.order import Order
from streamtok.order.orders import SingleOrder
from streamtok.order.remainder import RowSet, mixed_remainder, plain_remainder
from streamtok.pipeline import resuming, state, unseen_v1
from streamtok.pipeline.leftovers import leftovers
from streamtok.pipeline.overlaps import refuse_overlaps
from streamtok.rows import Rows
from streamtok.rows.mixture import Blend, FiniteMixture, Mixture, MixtureSlice
from streamtok.rows.sources import unsliced
from streamtok.rows.windows import Windows

_log = logging.getLogger("streamtok")
_ONLY_SOURCE = "corpus"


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
    saved = state.decode(state_dict)
    shuffle = state.shuffle_from(saved.shuffle)
    if shuffle == "shards" and isinstance(rows, Mixture):
        shuffle = False
    rows, saved, differences = resuming.continued(rows, shuffle, saved)
    changed = None if differences or saved.version == 1 else rows.first_change(saved.rows)
    if changed is not None and any(stop > changed for _, stop in saved.timeline.skips):
        differences = [f"it skips steps after position {changed}, where the weights now differ"]
    if differences:
        raise CheckpointError(
            f"The state is from other rows: {'; '.join(differences)}. Pass unseen the rows as "
            "that run had them, and build the new ones from what it returns."
        )
    order = rows.order(shuffle, saved.seed)
    sources, weights = {_ONLY_SOURCE: rows}, {_ONLY_SOURCE: 1}
    if isinstance(rows, Mixture):
        sources = dict(rows.sources.items())
        weights = rows.schedule[max(start for start in rows.schedule if start <= saved.position)]
        refuse_overlaps(sources)

    found: dict[str, tuple[Corpus | None, int]] = {}
    are_windows = all(isinstance(unsliced(own)[0], Windows) for own in sources.values())
    if saved.version == 1 and are_windows and "began" not in saved.rows:
        for source, (name, own) in enumerate(sources.items()):
            found[name] = unseen_v1.left_of(name, own, source, order, saved)
    else:
        for (name, own), left in zip(sources.items(), _remainder(rows, order, saved), strict=True):
            run = (name, saved.seed, saved.shuffle, saved.rows.get("began"))
            corpus, lost = leftovers(own, left, run)
            if corpus is not None and isinstance(rows, Mixture):
                corpus = replace(corpus, weight=weights.get(name, 0))
            found[name] = corpus, lost
    given = rows.sources.given if isinstance(rows, Mixture) else list(sources)
    corpora = {name: kept for name in given if (kept := found[name][0])}
    result = Unseen(
        corpora,
        {name: weights.get(name, 0) for name in corpora},
        {name: found[name][1] for name in given},
    )
    _report(result, saved.position)
    return result


def _check_rows(rows: object) -> None:
    if not isinstance(rows, Rows):
        raise TypeError(
            f"unseen takes the rows that the run was on, not {type(rows).__name__}: "
            "unseen(pipeline.rows, pipeline.state_dict())."
        )
    if isinstance(rows, MixtureSlice) or not rows.corpora or rows.layout.lines > 1:
        raise TypeError(
            "unseen needs a run on windows, documents or packed rows, or a whole mixture of them."
        )


def _remainder(rows: Rows, order: Order, saved: state.State) -> list[RowSet]:
    position = saved.position
    if isinstance(rows, Mixture):
        assert isinstance(order, Blend)
        sources, served = rows.sources.rows, order.served(position).tolist()
        if isinstance(rows, FiniteMixture) and position > len(rows):
            _refuse_partial_passes(rows)
        found = mixed_remainder(order, saved.timeline, position)
    else:
        sources, served = [rows], [position]
        found = [plain_remainder(cast(SingleOrder, order), saved.timeline, position)]
    # The tokens of a dropped row are in other rows once the windows have shifted.
    return [
        RowSet() if own.shift_limit and count > len(own) else left
        for own, count, left in zip(sources, served, found, strict=True)
    ]


def _refuse_partial_passes(rows: FiniteMixture) -> None:
    counts = rows.schedule[max(rows.schedule)]
    if partial := [
        name for name, own in rows.sources.items() if 0 < counts.get(name, 0) < len(own)
    ]:
        raise DataError(
            f"The run is past its first epoch, and each epoch takes another part of "
            f"{name_some(partial)}. unseen can tell what is left only up to the end of the first."
        )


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
