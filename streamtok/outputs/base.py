"""What the engine needs of an output."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from streamtok.batch import Arrays, HostBatch

Thread: TypeAlias = Literal["worker", "transfer", "delivery"]


class Output(Protocol):
    """Turns host batches into the arrays of one framework, on one device.

    An output is made on the caller's thread when a loop starts, and serves that loop only.
    """

    @property
    def prepares_on(self) -> Thread:
        """Where `prepare` runs. An output with a transfer thread is given compact batches."""

    def prepare(self, batch: HostBatch) -> Any:
        """Expand a batch. Unless on workers, calls come in order, all from one thread."""

    def hand_over(self, prepared: Any) -> Any:
        """Finish on the consumer's thread, at the moment the batch is delivered."""


@dataclass(frozen=True, slots=True)
class DirectOutput:
    """An output with nothing to overlap: it only wraps or moves finished arrays."""

    arrays: Arrays
    prepares_on: Thread = "worker"

    def prepare(self, batch: HostBatch) -> Any:
        return batch.expand(self.arrays)

    def hand_over(self, prepared: Any) -> Any:
        return prepared
