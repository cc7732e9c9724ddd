"""What a run has not trained on, as corpora for its next stage."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

from streamtok.corpus import Corpus
from streamtok.errors import CheckpointError, DataError, name_some
from streamtok.order.orders import Blocks, SingleOrder
from streamtok.pipeline import state
from streamtok.pipeline.stitched import StitchedCorpus, Stretches, stored_corpus
from streamtok.rows import Rows
from streamtok.rows.mixture import Blend, Mixture
from streamtok.rows.sources import unsliced
from streamtok.rows.windows import Windows

_log = logging.getLogger("streamtok")
_ONLY_SOURCE = "corpus"


@dataclass(frozen=True)
class Unseen:
    """The tokens that a run has not reached. Windows that were not mixed are named `"corpus"`.

    Attributes:
        corpora: What is left of each source. One with nothing left is absent.
        lost_tokens: For every source, the tokens that are neither trained on nor left: the rest
            of the blocks that were begun, and the edges of the others. Skipped steps that the run
            had passed count as trained on.
    """

    corpora: dict[str, Corpus]
    lost_tokens: dict[str, int]

    @property
    def corpus(self) -> Corpus:
        """What is left, where the run had one source."""
        if len(self.lost_tokens) > 1:
            raise ValueError("The run was on a mixture. Use .corpora, which has each source's.")
        return next(iter(self.corpora.values()))


def unseen(rows: Rows, state_dict: Mapping[str, Any]) -> Unseen:
    """Return the blocks that a run had not begun, to go on at another `seq_len` or in a mixture.

    No token of them was in any row before the checkpoint. They are joined end to end, as shards
    are, so a window may run from one into an unrelated one. Nothing is read.

    Args:
        rows: The windows, or mixture of windows, that the run was on.
        state_dict: Its pipeline's state.

    Raises:
        CheckpointError: If the state is from other rows.
        DataError: If nothing is left.
    """
    if not isinstance(rows, Rows):
        raise TypeError(
            f"unseen takes the rows that the run was on, not {type(rows).__name__}: "
            "unseen(pipeline.rows, pipeline.state_dict())."
        )
    sources = dict(rows.sources.items()) if isinstance(rows, Mixture) else {_ONLY_SOURCE: rows}
    if others := [name for name, own in sources.items() if not _are_windows(own)]:
        where = f" Not windows: {name_some(others)}." if isinstance(rows, Mixture) else ""
        raise TypeError(f"unseen needs a run on windows, or on a mixture of windows.{where}")
    saved = state.decode(state_dict)
    shuffle, position = state.shuffle_from(saved.shuffle), saved.position
    differences = rows.differences(saved.rows, position)
    if shuffle == "shards" and not differences:
        is_same = saved.shuffle["shards"] == state.checksum(rows.shard_edges().tolist())
        differences = [] if is_same else ["the corpus is cut into other shards"]
    if differences:
        raise CheckpointError(
            f"The state is from other rows: {'; '.join(differences)}. Pass unseen the rows as "
            "that run had them, and build the new ones from what it returns."
        )

    if isinstance(rows, Mixture):
        order = rows.order(shuffle, saved.seed)
        served, unbegun = order.served(position).tolist(), _unbegun(order, position)
        _refuse_overlaps(sources)
    else:
        single = cast(SingleOrder, rows.order(shuffle, saved.seed))
        served, unbegun = (
            [position],
            [single.begun(position, len(rows)) if position < len(rows) else []],
        )

    corpora, lost_tokens = {}, {}
    for (name, own), count, blocks in zip(sources.items(), served, unbegun, strict=True):
        windows, first_row = cast(tuple[Windows, int], unsliced(own))
        recipe = (name, saved.seed, saved.shuffle, windows.seq_len, windows.stride, first_row)
        blocks = blocks if count else [Blocks.run(0, len(own))]
        left: Corpus | None = windows.corpus
        if count or own is not windows:
            left = _joined(windows, first_row, blocks, (*recipe, len(own)))
        corpora[name] = left
        unserved_tokens = max(0, len(own) - count) * min(windows.stride, windows.seq_len + 1)
        lost_tokens[name] = max(0, unserved_tokens - len(left or ()))
    given = rows.sources.given if isinstance(rows, Mixture) else list(sources)
    found = Unseen(
        {name: left for name in given if (left := corpora[name])},
        {name: lost_tokens[name] for name in given},
    )
    _report(found, position)
    if any(start >= position for start, _ in saved.timeline.skips):
        _log.warning("The run was yet to skip some steps. Their rows may be among what is left.")
    return found


def _are_windows(rows: Rows) -> bool:
    return isinstance(unsliced(rows)[0], Windows)


def _unbegun(order: Blend, position: int) -> list[list[Blocks]]:
    progress, sequences, found = order.progress(position), order.sequences, []
    for source, size in enumerate(sequences.sizes.tolist()):
        reach = progress.reach(source)
        if reach == 0 or sequences.seed is None:
            found.append([Blocks.run(min(reach, size), size)])
        else:
            places, blocks = sequences.blocks_in(source, reach, size)
            found.append([*blocks, Blocks.run(places.stop, size)] * (places.start <= places.stop))
    return found


def _joined(
    windows: Windows, first_row: int, unbegun: list[Blocks], recipe: tuple[Any, ...]
) -> Corpus | None:
    # A window shares this many tokens with the one before it, which may have been trained on.
    overlap = windows.seq_len + 1 - windows.stride
    shards = [
        Stretches(
            url="<unseen>",
            format="unseen",
            dtype=windows.corpus.dtype,
            num_tokens=len(blocks.numbers) * stretch_tokens,
            whole=windows.corpus,
            blocks=blocks,
            stride=windows.stride,
            offset=first_row * windows.stride + max(0, overlap),
            stretch_tokens=stretch_tokens,
        )
        for blocks in unbegun
        if (stretch_tokens := blocks.rows * windows.stride - abs(overlap)) > 0 and blocks.numbers
    ]
    if not shards:
        return None
    if len(shards) == 1 and len(shards[0].blocks.numbers) == 1:
        ((start, stop),) = shards[0].runs(0, shards[0].num_tokens)
        return windows.corpus[start:stop]
    numbers = [(shard.blocks.numbers.start, shard.blocks.numbers.stop) for shard in shards]
    return StitchedCorpus.of(shards, (recipe, numbers))


def _refuse_overlaps(sources: dict[str, Rows]) -> None:
    """What one source has not reached, another on the same tokens may have."""
    claims: dict[object, list[tuple[int, int, str]]] = {}
    for name, rows in sources.items():
        windows, first_row = cast(tuple[Windows, int], unsliced(rows))
        # Slices of windows that meet share a token, which `_joined` leaves out of both.
        first = first_row * windows.stride + (first_row > 0)
        stop = (first_row + len(rows) - 1) * windows.stride + windows.seq_len + 1
        corpus = stored_corpus(windows.corpus[first : None if rows is windows else stop])
        for shard, start in zip(corpus.shards, corpus.shard_starts, strict=False):
            # Shards with no file have no name of their own.
            key = corpus.fingerprint["sample"] if shard.url.startswith("<") else shard.url
            first, stop = max(0, -start), min(shard.num_tokens, corpus.num_tokens - start)
            if first < stop:
                claims.setdefault(key, []).append((first, stop, name))
    for runs in claims.values():
        for (_, stop, one), (start, _, other) in pairwise(sorted(runs)):
            if start < stop and one != other:
                raise DataError(
                    f"The sources {one!r} and {other!r} draw on the same tokens, so what is new to "
                    "one may have been trained on through the other. unseen needs separate data."
                )


def _report(found: Unseen, position: int) -> None:
    lost = sum(found.lost_tokens.values())
    if not found.corpora:
        raise DataError(
            f"Nothing is left unseen at position {position:,}: every block has been begun, and "
            f"{lost:,} untrained tokens lie inside those. Use an earlier checkpoint or new data. A "
            "small corpus is begun all at once, unless the run has a shuffle with fewer lanes."
        )
    empty = [name for name in found.lost_tokens if name not in found.corpora]
    _log.log(
        logging.WARNING if lost or empty else logging.INFO,
        "%s tokens are unseen. Another %s are lost, in partly used blocks and at block edges.%s",
        f"{sum(map(len, found.corpora.values())):,}",
        f"{lost:,}",
        f" Nothing is left of {name_some(empty)}." if empty else "",
    )
