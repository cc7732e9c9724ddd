"""`mix`: checks its sources and their weights, and makes a mixture of them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any, TypeAlias

from streamtok.corpus.vocabulary import require_one_vocabulary
from streamtok.errors import DataError, name_some
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.mixing.mixture import Mixture
from streamtok.mixing.saved_blends import Schedule
from streamtok.rows import Layout, Rows

Weights: TypeAlias = Mapping[str, float]

MAX_SOURCES = 10_000
MAX_PHASES = 10_000
MAX_WEIGHTS = 1_000_000
_EXACT_UP_TO = 10**6
_PRECISION = 10**9


def mix(
    sources: Mapping[str, Rows],
    weights: Weights | Mapping[int, Weights] | None = None,
    *,
    passes: float | Mapping[str, float] | None = None,
) -> Rows:
    """Blend rows into one stream, in which each source runs through epochs of its own.

    Batches gain `source`: for each row, the index of its source in `sources`.

    Args:
        sources: Windows, packed rows or documents of one length, by name. The names, not their
            order, decide which rows come when.
        weights: Each source's share of the rows, on any scale. By default its number of rows,
            or for what `unseen` left of a mixture, the weights that that had. Or a schedule,
            `{position: weights}` with positions in rows over all ranks, in which a source left out
            has weight 0. A mixture by weights is endless.
        passes: In place of weights: how many times an epoch holds the rows of each source, or of
            all. Half a pass is half of the rows, once. A loop ends with the epoch, unless the
            pipeline has `repeat=True`.
    """
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
        raise TypeError('mix takes rows by name, as in {"web": rows}. Each name must be a string.')
    if not 1 <= len(sources) <= MAX_SOURCES:
        raise ValueError(f"mix takes from 1 to {MAX_SOURCES:,} sources, not {len(sources):,}.")
    for name, rows in sources.items():
        _check_source(name, rows)
    sources = {str(name): rows for name, rows in sources.items()}
    shapes = {_shape_of(rows.layout): name for name, rows in sources.items()}
    if len(shapes) > 1:
        found = name_some([f"{name!r} has {shape}" for shape, name in shapes.items()])
        raise ValueError(f"The sources of a mixture need rows of one shape, but {found}.")
    require_one_vocabulary(
        (f"the source {name!r}", record)
        for name, rows in sources.items()
        for _, record in rows.corpora[0].tokenizers
    )
    if passes is None:
        shares = _default_weights(sources) if weights is None else weights
        return Mixture(sources, _checked_schedule(shares, sources), is_by_size=weights is None)
    if weights is not None:
        raise ValueError("Give mix weights or passes, not both: either decides the shares.")
    return Mixture(sources, {0: _checked_passes(passes, sources)}, endless=False)


def _shape_of(layout: Layout) -> str:
    """All that the sources must agree on, in words."""
    shape, stored = f"{'pairs of ' if layout.lines > 1 else ''}{layout.columns}", layout.stored
    axes = "[B, T]" if stored.per_token else "[B]"
    columns = [f"{name!r} as {axes} {dtype}" for name, dtype in stored.dtypes.items()]
    return " with ".join([f"{shape} tokens", *columns])


def _default_weights(sources: Mapping[str, Rows]) -> dict[str, Any]:
    """By size. Sources that were left from a mixture share theirs out as that mixture did."""
    sizes = {name: len(rows) for name, rows in sources.items()}
    handovers = {name: rows.corpora[0].handover for name, rows in sources.items()}
    for name, handover in handovers.items():
        if handover.next_change is not None:
            raise ValueError(
                f"{name!r} is left from a mixture whose weights were still to change, at position "
                f"{handover.next_change:,}. Give mix this stage's, or unseen(...).weights."
            )
    carried = {name: left.weight for name, left in handovers.items() if left.weight is not None}
    if not any(carried.values()):
        return sizes
    unit = Fraction(sum(sizes[name] for name in carried), sum(carried.values()))
    return sizes | {name: weight * unit for name, weight in carried.items()}


def _check_source(name: str, rows: object) -> None:
    if not isinstance(rows, Rows) or not rows.corpora:
        raise TypeError(
            f"The source {name!r} must be rows of tokens, not {type(rows).__name__}. Wrap a corpus "
            "in st.windows(corpus, seq_len). To mix records, store their tokens with st.write."
        )
    if rows.is_mixed:
        raise TypeError(f"The source {name!r} is itself a mixture. Put its sources in this one.")
    if len(rows) == 0:
        raise DataError(f"The source {name!r} has no rows. Check its slice, or leave it out.")


def _checked_schedule(weights: Weights | Mapping[int, Weights], names: Collection[str]) -> Schedule:
    """Read either form of `weights`.

    >>> _checked_schedule({0: {"a": 0.7, "b": 0.3}, 5: {"b": 3, "a": 7}, 9: {"a": 2}}, "ab")
    {0: {'a': 7, 'b': 3}, 9: {'a': 1}}
    """
    values = weights.values() if isinstance(weights, Mapping) else ()
    is_schedule = any(isinstance(value, Mapping) for value in values)
    phases: Mapping[Any, Any] = weights if is_schedule else {0: weights}
    if len(phases) > (most := min(MAX_PHASES, MAX_WEIGHTS // len(names))):
        raise ValueError(f"A state can hold only {most:,} changes of these weights. Make fewer.")
    phases = {checked_int("A position in weights", start, 0): phases[start] for start in phases}
    if 0 not in phases:
        raise ValueError(f"The schedule starts at {min(phases):,}. Give the weights at 0 as well.")
    schedule: Schedule = {}
    for position in sorted(phases):
        what = f"weights at position {position:,}" if is_schedule else "weights"
        exact = _positive(phases[position], names, what)
        whole = dict(zip(exact, whole_weights(list(exact.values())), strict=True))
        if whole != next(reversed(schedule.values()), None):
            schedule[position] = whole
    _require_all(names, phases.values(), "weights")
    return schedule


def _checked_passes(passes: float | Weights, sources: Mapping[str, Sized]) -> dict[str, int]:
    """Return how many rows an epoch has of each source that is used.

    >>> _checked_passes({"a": 2, "b": 0.5, "c": 0}, {"a": range(10), "b": range(7), "c": []})
    {'a': 20, 'b': 3}
    """
    each = passes if isinstance(passes, Mapping) else dict.fromkeys(sources, passes)
    exact = _positive(each, sources, "passes")
    _require_all(sources, [each], "passes")
    counts = {name: int(number * len(sources[name])) for name, number in exact.items()}
    checked_int("The number of rows in these passes", sum(counts.values()), 1, MAX_POSITION // 16)
    return {name: count for name, count in counts.items() if count}


def _require_all(names: Collection[str], given: Iterable[Weights], what: str) -> None:
    if unnamed := sorted(set(names).difference(*given)):
        raise ValueError(f"{what} has no entry for {name_some(unnamed)}. Give each one, even 0.")


def _positive(numbers: Any, names: Collection[str], what: str) -> dict[str, Fraction]:
    """Check numbers by source, and return the positive ones in order of name."""
    if not isinstance(numbers, Mapping):
        raise TypeError(f'The {what} must be a dict such as {{"web": 7}}, not {numbers!r}.')
    for name, number in numbers.items():
        if name not in names:
            known = name_some(list(names), most=20)
            raise ValueError(f"The {what} name {name!r}, but the sources are {known}.")
        if isinstance(number, bool) or not isinstance(number, Real | Decimal):
            raise TypeError(f"In the {what}, {name!r} must be a number, not {number!r}.")
        if not 0 <= float(number) < math.inf:
            raise ValueError(f"In the {what}, {name!r} must be finite and not negative: {number}.")
    if not any(numbers.values()):
        raise ValueError(f"The {what} are all zero. At least one must be positive.")
    # Through text, so that a float32 0.7 is seven tenths too.
    return {name: Fraction(str(numbers[name])) for name in sorted(numbers) if numbers[name]}


def whole_weights(weights: Sequence[Fraction]) -> list[int]:
    """Return whole numbers in the same proportions, however those were written.

    Simple ratios are exact. Others are rounded to a billionth of the largest, but never to 0.
    Checkpoints depend on the result.

    >>> whole_weights([Fraction(0.7), Fraction(0.3), Fraction(0)])
    [7, 3, 0]
    """
    # Rounding may land on a simple ratio. Weights copied from a state must give themselves again.
    return _rounded([Fraction(count) for count in _rounded(weights)])


def _rounded(weights: Sequence[Fraction]) -> list[int]:
    largest = max(weights)
    ratios = [weight / largest for weight in weights]
    scale = 1
    for ratio in ratios:
        simple = ratio.limit_denominator(_EXACT_UP_TO)
        scale = math.lcm(scale, simple.denominator)
        if scale > _EXACT_UP_TO or abs(simple - ratio) > ratio / 10**14:
            scale = _PRECISION
            break
    counts = [max(round(ratio * scale), int(ratio > 0)) for ratio in ratios]
    common = math.gcd(*counts)
    return [count // common for count in counts]
