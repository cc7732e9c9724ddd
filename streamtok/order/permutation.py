"""Keyed permutations that are computed, never stored. Checkpoints depend on every bit of them."""

import hashlib
import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]
Keys = NDArray[np.uint64]

SWAP_ROUNDS = 20
GOLDEN_RATIO = 0x9E3779B97F4A7C15
_ROUNDS = 8


def key_from(*parts: int | str) -> Keys:
    """Hash a seed and some labels to a key, held in an array of one."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return np.array([int.from_bytes(digest, "little")], np.uint64)


def derive(key: Keys, values: ArrayLike) -> Keys:
    """Return an unrelated 64-bit number for each pair of key and value (SplitMix64's mixer)."""
    mixed: Keys = np.atleast_1d(values).astype(np.uint64) * np.uint64(GOLDEN_RATIO) + key
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def permute(indices: Indices, size: int, keys: Keys, *, inverse: bool = False) -> Indices:
    """Send each index in `range(size)` to its place in the permutation that its key picks.

    `keys` holds one key for all indices, or one for each.

    >>> shuffled = permute(np.arange(6), 6, key_from(0))
    >>> sorted(shuffled.tolist()), permute(shuffled, 6, key_from(0), inverse=True).tolist()
    ([0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5])
    """
    if size <= 1 or len(indices) == 0:
        return indices.copy()
    # A Feistel network over a grid just big enough. Whatever lands past the end goes in again.
    width = max(4, math.isqrt(size - 1) + 1)
    height = max(4, -(-size // width))
    round_keys = derive(keys, np.arange(1, _ROUNDS + 1)[:, None])
    values = _feistel(indices.astype(np.uint64), height, width, round_keys, inverse)
    outside = np.flatnonzero(values >= np.uint64(size))
    while len(outside):
        own_keys = round_keys if len(keys) == 1 else round_keys[:, outside]
        values[outside] = _feistel(values[outside], height, width, own_keys, inverse)
        outside = outside[values[outside] >= np.uint64(size)]
    return values.astype(np.int64)


def _feistel(values: Keys, height: int, width: int, round_keys: Keys, inverse: bool) -> Keys:
    sides = np.uint64(height), np.uint64(width)
    halves = list(np.divmod(values, sides[1]))
    for number in reversed(range(_ROUNDS)) if inverse else range(_ROUNDS):
        moved, side = number % 2, sides[number % 2]
        # The hash's top half, scaled to the side: a multiplication where `%` would divide.
        shift = ((derive(round_keys[number], halves[1 - moved]) >> np.uint64(32)) * side) >> 32
        total = halves[moved] + (side - shift if inverse else shift)
        halves[moved] = np.minimum(total, total - side)  # Below `side`, the difference wraps.
    return halves[0] * sides[1] + halves[1]


def permute_each(indices: Indices, sizes: Indices, keys: Keys, *, inverse: bool = False) -> Indices:
    """Like `permute`, with a size for each index: the swap-or-not shuffle.

    Each round pairs every index with its mirror image about a keyed pivot, and swaps some pairs.

    >>> sorted(permute_each(np.arange(5), np.full(5, 5), key_from(0)).tolist())
    [0, 1, 2, 3, 4]
    """
    round_keys = derive(keys, np.arange(SWAP_ROUNDS)[:, None])
    pivots = (round_keys >> np.uint64(1)).astype(np.int64) % sizes
    for number in reversed(range(SWAP_ROUNDS)) if inverse else range(SWAP_ROUNDS):
        partners = (pivots[number] - indices) % sizes
        swaps = derive(round_keys[number], np.maximum(indices, partners)).view(np.int64) < 0
        indices = np.where(swaps, partners, indices)
    return indices


def scatter(turns: Indices, sizes: Indices, keys: Keys) -> Indices:
    """Return which row of a block of `sizes` rows is served at each turn: keyed bit reversal.

    Even turns get one half of the block and odd turns the other, and so on within each half. So
    when 2, 4 or 8 ranks take turns at a block, each needs one contiguous part of it.

    >>> scatter(np.arange(6), np.full(6, 6), np.zeros(6, np.uint64)).tolist()
    [0, 3, 2, 5, 1, 4]
    """
    turn, size, swaps = turns.astype(np.int32), sizes.astype(np.int32), keys.astype(np.int32)
    row = np.zeros_like(turn)
    for _ in range(int(sizes.max(initial=1) - 1).bit_length()):
        odd = turn & 1
        half = (size + 1 - odd) >> 1
        row += (size - half) * (odd ^ (swaps & 1))
        turn, size, swaps = turn >> 1, half, swaps >> 1
    return row.astype(np.int64)
