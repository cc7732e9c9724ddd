"""`mix`: checks that sources fit together, and makes a mixture of them."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from streamtok.corpus.vocabulary import require_one_vocabulary
from streamtok.errors import DataError, name_some
from streamtok.mixing.mixture import Mixture
from streamtok.mixing.schedule import Weights, checked_passes, checked_schedule
from streamtok.rows import Layout, Rows

MAX_SOURCES = 10_000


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
    if not isinstance(sources, Mapping):
        raise TypeError(f'mix takes rows by name, as in {{"web": rows}}, not {type(sources)}.')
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
    if passes is not None:
        if weights is not None:
            raise ValueError("Give mix weights or passes, not both: either decides the shares.")
        sizes = {name: len(rows) for name, rows in sources.items()}
        return Mixture(sources, {0: checked_passes(passes, sizes)}, endless=False)
    schedule = checked_schedule(_default_weights(sources) if weights is None else weights, sources)
    return Mixture(sources, schedule, is_by_size=weights is None)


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
                f"{handover.next_change:,}, as for a cool-down. Give mix the weights or the "
                "schedule of this stage. For those of the checkpoint, pass unseen(...).weights."
            )
    carried = {name: left.weight for name, left in handovers.items() if left.weight is not None}
    if not any(carried.values()):
        return sizes
    unit = Fraction(sum(sizes[name] for name in carried), sum(carried.values()))
    return sizes | {name: weight * unit for name, weight in carried.items()}


def _check_source(name: object, rows: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A source's name must be a string, not {name!r}.")
    if not isinstance(rows, Rows) or not rows.corpora:
        raise TypeError(
            f"The source {name!r} must be rows of tokens, not {type(rows).__name__}. Wrap a corpus "
            "in st.windows(corpus, seq_len). To mix records, store their tokens with st.write."
        )
    if rows.is_mixed:
        raise TypeError(
            f"The source {name!r} is itself a mixture. Name its sources in the outer one instead, "
            "with their weights multiplied."
        )
    if len(rows) == 0:
        raise DataError(f"The source {name!r} has no rows. Check its slice, or leave it out.")
