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
_LEAST_SAVING = 1500 * _EVEN_LENGTH
"""What a swap must save to be worth its reads: the time of about so many tokens."""
_SWAPS = 3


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
        load, rank = heapq.heappop(loads)
        ranks.append(rank)
        room[rank] -= 1
        if room[rank]:
            heapq.heappush(loads, (load + cost, rank))
    return _seated(rows[np.argsort(ranks, kind="stable")], _back_and_forth(costs), is_free)


def by_cost_with_few_moves(costs: Indices, is_free: NDArray[np.bool_]) -> Indices:
    """Like `by_cost`, but rows stay on their rank, bar swaps that save a late rank much time.

    >>> costs = np.array([[[8], [9]], [[1], [2]]]) * _LEAST_SAVING
    >>> (costs.take(by_cost_with_few_moves(costs, costs > 0)) // _LEAST_SAVING).tolist()
    [[[9], [1]], [[8], [2]]]
    """
    costs = np.where(is_free, costs, costs[is_free].sum() // max(1, is_free.sum()))
    hands, can_move = _places(costs).reshape(len(costs), -1), is_free.reshape(len(costs), -1)
    for _ in range(_SWAPS):
        # The latest rank is paired with the earliest, and so on, and gets its cheapest row.
        held = costs.take(hands)
        loads = held.sum(axis=1)
        by_load = np.argsort(loads, kind="stable")
        early, late = by_load[: len(loads) // 2], by_load[::-1][: len(loads) // 2]
        cheapest = np.where(can_move, held, held.max() + 1)[early].argmin(axis=1)
        handed_over = held[late] - held[early, cheapest, None]
        savings = np.minimum(handed_over, (loads[late] - loads[early])[:, None] - handed_over)
        savings *= can_move[late] & can_move[early, cheapest, None]
        pays = savings.max(axis=1) >= _LEAST_SAVING
        given, taken = (late[pays], savings.argmax(axis=1)[pays]), (early[pays], cheapest[pays])
        hands[given], hands[taken] = hands[taken], hands[given]
    rows = _dearest_first_on_each_rank(costs.take(hands), can_move)
    return hands.take(_seated(rows, _back_and_forth(costs), is_free))


def by_length(lengths: Indices, is_free: NDArray[np.bool_]) -> Indices:
    """Give each batch rows of like length, and the ranks like batches at the same time.

    >>> lengths = np.array([[[1, 8], [3, 6]], [[5, 4], [7, 2]]])
    >>> lengths.take(by_length(lengths, lengths > 0)).tolist()
    [[[8, 7], [2, 1]], [[6, 5], [4, 3]]]
    """
    places = _places(lengths).transpose(1, 0, 2)
    places[1::2] = places[1::2, ::-1]  # Or the first rank would always have the longest.
    return _seated(_dearest_first(lengths, is_free), places, is_free)


def by_length_with_no_moves(lengths: Indices, is_free: NDArray[np.bool_]) -> Indices:
    """Like `by_length`, but each rank only sorts the rows that it has."""
    return _seated(_dearest_first_on_each_rank(lengths, is_free), _places(lengths), is_free)


def _back_and_forth(table: Indices) -> Indices:
    """Return each rank's places, going to and fro through its batches, which evens those out."""
    places = _places(table).transpose(0, 2, 1)
    places[:, 1::2] = places[:, 1::2, ::-1]
    return places


def _places(table: Indices) -> Indices:
    return np.arange(table.size).reshape(table.shape)


def _dearest_first(costs: Indices, is_free: NDArray[np.bool_]) -> Indices:
    free = np.flatnonzero(is_free)
    return free[np.argsort(-costs.take(free), kind="stable")]


def _dearest_first_on_each_rank(costs: Indices, is_free: NDArray[np.bool_]) -> Indices:
    rows = _dearest_first(costs, is_free)
    return rows[np.argsort(rows // costs[0].size, kind="stable")]


def _seated(rows: Indices, places: Indices, is_free: NDArray[np.bool_]) -> Indices:
    """Put rows in the free ones of `places`, both in the order given."""
    origins = np.arange(is_free.size)
    origins[places[is_free.take(places)]] = rows
    return origins.reshape(is_free.shape)
