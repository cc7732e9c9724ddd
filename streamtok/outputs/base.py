"""What the engine needs of an output."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from streamtok.batch import Group

Thread: TypeAlias = Literal["worker", "transfer", "delivery"]


class Output(ABC):
    """Turns what the engine wrote into the arrays of one framework, on one device.

    An output is made on the caller's thread when a loop starts, and serves that loop only. Both
    ways to prepare return an iterator, which the caller's thread advances as it takes each batch.
    """

    prepares_on: Thread = "worker"
    """An output with a transfer thread is given narrow groups, in order."""

    @abstractmethod
    def prepare_group(self, group: Group) -> Iterator[Any]: ...

    @abstractmethod
    def prepare_batch(self, batch: Any) -> Iterator[Any]:
        """Deliver the arrays of numbers in what a stage or a collate function made."""

    def enter_thread(self) -> None:  # noqa: B027
        """Make one of the engine's threads ready to call this output."""

    def staging_memory(self, nbytes: int) -> Any:
        """Return memory that a device can copy from, or None if any memory will do."""
        return None
