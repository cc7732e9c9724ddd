"""The arithmetic: which rows go in which step, on which rank. Pure NumPy, with no I/O."""

from streamtok.order.orders import (
    BLOCK_TOKENS,
    ExactOrder,
    FileOrder,
    LaneOrder,
    Lanes,
    Order,
    ShardOrder,
    Shuffle,
    default_block_rows,
    row_seeds,
)
from streamtok.order.permutation import Indices
from streamtok.order.sharing import NO_POSITION, Ranks
from streamtok.order.timeline import EpochEnd, Pace, Timeline

__all__ = [
    "BLOCK_TOKENS",
    "NO_POSITION",
    "EpochEnd",
    "ExactOrder",
    "FileOrder",
    "Indices",
    "LaneOrder",
    "Lanes",
    "Order",
    "Pace",
    "Ranks",
    "ShardOrder",
    "Shuffle",
    "Timeline",
    "default_block_rows",
    "row_seeds",
]
