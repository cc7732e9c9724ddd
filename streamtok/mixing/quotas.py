"""Quotas: how many lanes each source of a mixture gets in a round, and which.

Changing any result here changes the checkpoint format.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from streamtok.order.permutation import Indices, Keys, derive

_EXACT_UP_TO = 10**6
_PRECISION = 10**9
_SHUFFLED_TOGETHER = 8
_HALF = np.uint64(32)


def whole_weights(weights: Sequence[Fraction]) -> list[int]:
    """Return whole numbers in the same proportions, however those were written.

    Simple ratios are exact. Others are rounded to a billionth of the largest, but never to 0.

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


def quota(slots: int, weights: Sequence[int]) -> list[int]:
    """Divide slots among sources, such that one more slot takes none away from any of them.

    The sources are halved by weight, again and again, and each half takes its rounded share. Were
    they to take their shares in turn, the rounding of many small ones would add up in the last.

    >>> quota(9, [7, 0, 3]), quota(10, [7, 0, 3])
    ([6, 0, 3], [7, 0, 3])
    """
    used = [source for source, weight in enumerate(weights) if weight]
    edges = [0, *accumulate(weights[source] for source in used)]
    counts, groups = [0] * len(weights), [(0, len(used), slots)]
    for first, stop, share in groups:
        if stop - first == 1:
            counts[used[first]] = share
        else:
            total = edges[stop] - edges[first]
            middle = bisect_left(edges, edges[first] + total // 2, first + 1, stop - 1)
            left = (2 * share * (edges[middle] - edges[first]) + total) // (2 * total)
            groups += (first, middle, left), (middle, stop, share - left)
    return counts


def deal(counts: Indices, source_keys: Keys, key: Keys) -> Indices:
    """Return the source of each lane, giving `counts[s]` of them to source `s`.

    A source's lanes are spread evenly, so a run of lanes holds the blend. Neighbours are then
    shuffled, or the ranks, which take turns at the lanes, would each get a blend of their own.
    """
    sources = np.repeat(np.arange(len(counts)), counts)
    lanes = np.arange(len(sources))
    nth = lanes - (np.cumsum(counts) - counts)[sources]
    jitter = (derive(source_keys[sources] ^ key, nth) >> _HALF).astype(np.int64)
    sources = sources[np.argsort(((nth << 32) + jitter) // counts[sources], kind="stable")]
    noise = (derive(key, lanes) >> _HALF).astype(np.int64)
    groups = lanes // _SHUFFLED_TOGETHER
    sources = sources[np.argsort((groups << 32) + noise, kind="stable")]
    return np.roll(sources, int(key[0]) % (int(groups[-1]) + 1) * _SHUFFLED_TOGETHER)
