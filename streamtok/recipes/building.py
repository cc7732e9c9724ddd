"""Makes the calls that a recipe stands for, and those for the recipes that it comes after."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

from streamtok.corpus import Corpus, open_corpus
from streamtok.corpus.files import SeveralSplitsError
from streamtok.errors import DataError
from streamtok.mixing import mix
from streamtok.order import Pace, Timeline
from streamtok.pipeline import state
from streamtok.pipeline.batch_sizes import BatchSizes
from streamtok.recipes.schema import MAKERS, Recipe, Source, Weights
from streamtok.rows import Rows
from streamtok.space.tokens import Muted, stored_corpus
from streamtok.storage import Store
from streamtok.storage.files import split_url
from streamtok.storage.listing import shared_listings
from streamtok.subsets.unseen import unseen

T = TypeVar("T")
Credentials: TypeAlias = Mapping[str, Any] | None
_log = logging.getLogger("streamtok")
_OPENED_AT_ONCE = 8


@dataclass(frozen=True)
class _Stock:
    """What a recipe may draw from a source, after those before it."""

    whole: Corpus
    left: Corpus
    passes: float = 0.0
    num_filters: int = 0

    def narrowed(self, source: Source) -> "_Stock":
        """Return it with a source's further filters, and its muted documents."""
        where = source.where[self.num_filters :]
        whole = _chosen(self.whole, where, source.mute)
        left = whole if self.left is self.whole else _chosen(self.left, where, source.mute)
        return _Stock(whole, left, self.passes, len(source.where))


_Earlier: TypeAlias = dict[tuple[str, ...], _Stock]
"""What earlier recipes left of each source, by its name and paths."""


def training_rows(recipe: Recipe, credentials: Credentials = None) -> Rows:
    return _blend(recipe, _left_by(recipe._earlier, credentials), credentials)[0]


def plain_rows(recipe: Recipe) -> Rows:
    """Return the rows of a recipe's only source, unmixed."""
    (source,) = recipe.sources.values()
    return _rows(recipe, _open(source.path, source.options, None))


def validation_rows(recipe: Recipe, credentials: Credentials = None) -> Rows:
    """Muted documents are those of the training split, so only the filters apply."""

    def rows_of_split(name: str, source: Source) -> Rows | None:
        if source.val == []:
            return None
        options = source.options | {"split": None if source.val else "val"}
        try:
            corpus = _open(source.val or source.path, options, credentials)
        except DataError as error:
            advice = "In a recipe, `val: PATH` says where it is, and `val: false` leaves it out."
            raise DataError(f"Its val split cannot be opened. {error} {advice}") from error
        return _rows(recipe, _chosen(corpus, source.where, []))

    found = _for_each_source(recipe, rows_of_split)
    with recipe.at("sources"):
        return mix({name: rows for name, rows in found.items() if rows is not None})


def _blend(
    recipe: Recipe, earlier: _Earlier, credentials: Credentials
) -> tuple[Rows, dict[str, _Stock]]:
    """Return a recipe's rows, and its stocks as they are once it has drawn on them."""
    holders = defaultdict(list)
    for key, stock in earlier.items():
        for mark in _marks(stored_corpus(stock.whole)):
            holders[mark].append(key)

    def stock_of(name: str, source: Source) -> _Stock:
        if stock := earlier.get((name, *source.path)):
            return stock.narrowed(source)
        stored = _open(source.path, source.options, credentials)
        stock = _Stock(stored, stored).narrowed(source)
        for key in sorted({key for mark in _marks(stored) for key in holders.get(mark, ())}):
            _check_renamed(recipe, stock, earlier[key], key[0])
        return stock

    stocks = _for_each_source(recipe, stock_of)
    schedule = _schedule(recipe, {name: Fraction(len(stocks[name].left)) for name in stocks})

    def rows_of(name: str, _: Source) -> Rows:
        stock, phases = stocks[name], zip(pairwise(recipe.edges), schedule.values(), strict=True)
        if stock.left is not stock.whole and len(stock.left) > recipe.seq_len:
            needed = sum((stop - start) * shares.get(name, 0) for (start, stop), shares in phases)
            if len(rows := _rows(recipe, stock.left)) >= needed:
                return rows
        # Rather all of a source once more than a small remainder many times.
        stocks[name] = replace(stock, left=stock.whole)
        return _rows(recipe, stock.whole)

    sources = _for_each_source(recipe, rows_of)
    with recipe.at("phases"):
        rows = mix(sources, schedule)  # type: ignore[arg-type]
        order = rows.order(recipe.shuffling, recipe.seed)
    for name, served in zip(sources, rows.served(order, recipe.num_rows).tolist(), strict=True):
        stock = stocks[name]
        passes = stock.passes + served / len(sources[name]) * len(stock.left) / len(stock.whole)
        stocks[name] = replace(stock, passes=passes)
        if recipe.max_passes is not None and passes > recipe.max_passes:
            with recipe.at("max_passes"):
                raise ValueError(
                    f"The source {name!r} would get {passes:,.3f} passes, and the limit is "
                    f"{recipe.max_passes:g}. Lower its weight, shorten the run, or raise the limit."
                )
    return rows, stocks


def _marks(stored: Corpus) -> list[object]:
    """Return what tells a corpus again: its tokens after a move, and its files among others."""
    return [stored.fingerprint["sample"], *(shard.url for shard in stored.shards)]


def _check_renamed(recipe: Recipe, new: _Stock, old: _Stock, old_name: str) -> None:
    """A source has an earlier one's tokens under another name or path, and so inherits nothing."""
    problem = f"has tokens of the earlier source {old_name!r}, but not its name and path"
    muted = new.whole.muted or Muted()
    if old.whole.muted and muted.first_lacking(old.whole.muted) is not None:
        raise ValueError(f"It {problem}. Give it those, or `mute` the same documents.")
    if old.passes and recipe.max_passes:
        raise ValueError(f"It {problem}. Give it those, so that `max_passes` counts every pass.")
    _log.warning("A source of %s %s, so it starts afresh.", recipe._file, problem)


def _schedule(recipe: Recipe, sizes: Weights) -> dict[int, Weights]:
    """Return each source's share of each phase. A phase without weights goes by `sizes`."""
    groups: dict[str, Weights] = {}

    def shares_of(weights: Weights) -> Weights:
        total, shares = sum(weights.values()), defaultdict[str, Fraction](Fraction)
        for member, weight in weights.items():
            for name, share in groups.get(member, {member: Fraction(1)}).items():
                shares[name] += weight * share / total
        return dict(shares)

    for name, weights in recipe.groups.items():
        groups[name] = shares_of(weights)
    phases = zip(recipe.edges, recipe.phases, strict=False)
    return {start: shares_of(phase.weights or sizes) for start, phase in phases}


def _left_by(recipe: Recipe | None, credentials: Credentials) -> _Earlier:
    """Work out the state in which a recipe ends, and ask what that leaves."""
    if recipe is None:
        return {}
    earlier = _left_by(recipe._earlier, credentials)
    rows, stocks = _blend(recipe, earlier, credentials)
    with recipe.at("global_batch_size"):
        if recipe.skip and not recipe.global_batch_size:
            raise ValueError("A later recipe needs it, to know which rows the skipped steps hold.")
        # With steps of unknown size, the rows of a last, short one count as seen.
        sizes = BatchSizes.of(recipe.global_batch_size or 1, "global_batch_size").schedule
    timeline = Timeline(len(rows), (Pace(0, 0, sizes[0], "cross"),)).following(0, sizes, "cross")
    timeline = timeline.skipping(recipe.skipped_steps)
    shuffle = rows.shuffle_record(recipe.shuffling)
    step = timeline.steps_before(recipe.num_rows)
    end = state.State(step, timeline, recipe.seed, shuffle, rows.identity())
    with recipe.at("sources"):
        found = unseen(rows, state.encode(end), tokens=1)
    order = rows.order(recipe.shuffling, recipe.seed)
    for part, served in zip(rows.blended, rows.served(order, end.position), strict=True):
        stock = stocks[part.label]
        # `unseen` takes a filtered remainder for a source, and would go through it again.
        is_used_up = stock.left is not stock.whole and served >= len(part.rows)
        left = stock.whole if is_used_up or part.label in found.whole else found.corpora[part.label]
        earlier[part.label, *recipe.sources[part.label].path] = replace(stock, left=left)
    return earlier


def _for_each_source(recipe: Recipe, work: Callable[[str, Source], T]) -> dict[str, T]:
    def work_at(name: str) -> T:
        with recipe.at(f"sources.{name}"):
            return work(name, recipe.sources[name])

    # Threads hide a store's latency. On local files they would only fight for the GIL.
    stores = (Store(split_url(source.path[0])[0]) for source in recipe.sources.values())
    at_once = 1 if all(store.is_local for store in stores) else _OPENED_AT_ONCE
    with ThreadPoolExecutor(at_once, "streamtok-open", shared_listings.set, ({},)) as threads:
        return dict(zip(recipe.sources, threads.map(work_at, recipe.sources), strict=True))


def _open(paths: list[str], options: dict[str, Any], credentials: Credentials) -> Corpus:
    in_file = options.get("storage_options") or {}
    options = options | {"storage_options": {**in_file, **(credentials or {})}}
    # A list would say that nothing is held out.
    path = paths[0] if len(paths) == 1 else paths
    try:
        return open_corpus(path, **options)
    except SeveralSplitsError:
        options = options | {"split": options.get("split") or "train"}
        return open_corpus(path, **options)


def _chosen(corpus: Corpus, where: list[Any], mute: list[int]) -> Corpus:
    corpus = corpus.select(where) if where else corpus
    return corpus.mute(mute) if mute else corpus


def _rows(recipe: Recipe, corpus: Corpus) -> Rows:
    kind = recipe.rows or ("pairs" if all(shard.pairs for shard in corpus.shards) else "windows")
    options = recipe.row_options.model_dump(exclude_unset=True)
    if others := options.keys() - inspect.signature(MAKERS[kind]).parameters:
        raise ValueError(f"row_options.{min(others)} is not for rows={kind!r}.")
    return MAKERS[kind](corpus, recipe.seq_len, **options)
