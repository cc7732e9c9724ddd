"""Shares each step's positions out among the ranks, so that a rank's rows lie together."""

import math
from typing import NamedTuple

import numpy as np

from streamtok.order.permutation import Indices

NO_POSITION = -1


class Ranks(NamedTuple):
    """This process's place among the data-parallel ones."""

    rank: int
    world_size: int


def share(
    starts: Indices, sizes: Indices, width: int, ranks: Ranks, lanes: int, every_rank: bool = False
) -> Indices:
    """Return this rank's positions in each step, ascending, as a `[steps, width]` array.

    A step holds `sizes` positions from `starts` on. One too short to give this rank `width` of
    them ends in `NO_POSITION`. For `every_rank`, the array is `[ranks, steps, width]`.

    Without lanes each rank takes a run. With them, ranks take turns, which keeps each lane on one
    rank if the world size divides the lane count. If it does not, the few spare lanes are dealt
    last, so the others still stay put. Here lane 3 is spare, and rank 0 keeps lane 0:

    >>> share(np.array([0, 3, 6, 9]), np.full(4, 3), 1, Ranks(0, 3), lanes=4).tolist()
    [[0], [4], [8], [11]]
    """
    world_size = ranks.world_size
    rank = np.arange(world_size)[:, None, None] if every_rank else np.array(ranks.rank)
    starts, sizes, columns = starts[:, None], sizes[:, None], np.arange(width)
    if lanes == 0:
        each, extra = np.divmod(sizes, world_size)
        first = starts + rank * each + np.minimum(rank, extra)
        return np.where(columns < each + (rank < extra), first + columns, NO_POSITION)

    spare = lanes % world_size
    ranks_per_block = world_size // math.gcd(lanes, world_size)
    # A power of two of ranks taking turns at a block get a contiguous part each: see `scatter`.
    if ranks_per_block.bit_count() == 1 or spare == lanes:
        turns = (rank - starts) % world_size + world_size * columns
        return np.where(turns < sizes, starts + turns, NO_POSITION)

    fixed = lanes - spare

    def fixed_before(position: Indices) -> Indices:
        return position // lanes * fixed + np.minimum(position % lanes, fixed)

    first, stop = fixed_before(starts), fixed_before(starts + sizes)
    turns = (rank - first) % world_size + world_size * columns
    nth_fixed = first + turns
    nth_spare = starts - first + nth_fixed - stop
    positions = np.where(
        nth_fixed < stop,
        nth_fixed // fixed * lanes + nth_fixed % fixed,
        nth_spare // spare * lanes + fixed + nth_spare % spare,
    )
    last = np.iinfo(np.int64).max
    positions = np.sort(np.where(turns < sizes, positions, last), axis=-1)
    return np.where(positions == last, NO_POSITION, positions)
