"""The arithmetic: which rows go in which step, on which rank. Pure NumPy, with no I/O."""

from streamtok.order.orders import Lanes, Order, Shuffle
from streamtok.order.permutation import Indices
from streamtok.order.sharing import NO_POSITION, Ranks
from streamtok.order.timeline import Pace, Timeline

__all__ = ["NO_POSITION", "Indices", "Lanes", "Order", "Pace", "Ranks", "Shuffle", "Timeline"]
