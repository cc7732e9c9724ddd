"""Deals a step's rows anew among its places, given as `[ranks, batches, batch size]`.

Every rank works this out alone, so it is all in integers, and ties go by place. Each function
returns, for each place, the flat index of the place that its row comes from. Only the rows of
`is_free` places move.
"""

import heapq
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.order.permutation import Indices

Balancing: TypeAlias = Literal["cost", "length"]

_EVEN_LENGTH = 28_000
"""Where a document's attention costs as much as the rest of a layer, in a model like Llama-8B."""


def cost_of(lengths: Indices) -> Indices:
    """Return a number that grows as the time to train on each document does."""
    return lengths * (lengths + _EVEN_LENGTH)


def by_cost(costs: Indices, is_free: NDArray[np.bool_]) -> Indices:
    """Make ranks take equally long: the dearest row first, to the least loaded rank with room.

    All ranks train their dearest rows at the same time, since they may meet at every batch.

    >>> costs = np.array([[[9], [8]], [[1], [2]]])
    >>> costs.take(by_cost(costs, costs > 0)).tolist()
    [[[9], [1]], [[8], [2]]]
    """
    rows = _dearest_first(costs, is_free)
    row_costs, room = costs.take(rows).tolist(), is_free.sum(axis=(1, 2)).tolist()
    # A row that cannot move is taken to be an average one.
    average, most_room = sum(row_costs) // max(1, len(rows)), max(room)
    loads = sorted(((most_room - free) * average, rank) for rank, free in enumerate(room) if free)
    ranks = []
    for cost in row_costs:
        load, rank = loads[0]
        ranks.append(rank)
        room[rank] -= 1
        if room[rank]:
            heapq.heapreplace(loads, (load + cost, rank))
        else:
            heapq.heappop(loads)
    # A rank hands its rows to its batches back and forth, which evens those out as well.
    places = _places(costs).transpose(0, 2, 1)
    places[:, 1::2] = places[:, 1::2, ::-1]
    return _seated(rows[np.argsort(ranks, kind="stable")], places, is_free)


def by_length(lengths: Indices, is_free: NDArray[np.bool_]) -> Indices:
    """Give each batch rows of like length, and the ranks like batches at the same time.

    >>> lengths = np.array([[[1, 8], [3, 6]], [[5, 4], [7, 2]]])
    >>> lengths.take(by_length(lengths, lengths > 0)).tolist()
    [[[8, 7], [2, 1]], [[6, 5], [4, 3]]]
    """
    places = _places(lengths).transpose(1, 0, 2)
    places[1::2] = places[1::2, ::-1]  # Or the first rank would always have the longest.
    return _seated(_dearest_first(lengths, is_free), places, is_free)


def _places(table: Indices) -> Indices:
    return np.arange(table.size).reshape(table.shape)


def _dearest_first(costs: Indices, is_free: NDArray[np.bool_]) -> Indices:
    free = np.flatnonzero(is_free)
    return free[np.argsort(-costs.take(free), kind="stable")]


def _seated(rows: Indices, places: Indices, is_free: NDArray[np.bool_]) -> Indices:
    """Put rows in the free ones of `places`, both in the order given."""
    origins = np.arange(is_free.size)
    origins[places[is_free.take(places)]] = rows
    return origins.reshape(is_free.shape)
