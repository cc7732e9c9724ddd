"""What the engine needs of an output."""

from dataclasses import dataclass
from typing import Any, Protocol

from streamtok.batch import Arrays, HostBatch


class Output(Protocol):
    """Turns host batches into the arrays of one framework, on one device.

    An output is made on the caller's thread when a loop starts, and serves that loop only.
    """

    @property
    def transfers(self) -> bool:
        """Whether `prepare` copies to a device, and so should run ahead on the transfer thread."""

    def prepare(self, batch: HostBatch) -> Any:
        """Expand a batch. Calls come in order, all from one thread."""

    def hand_over(self, prepared: Any) -> Any:
        """Finish on the consumer's thread, at the moment the batch is delivered."""


@dataclass(frozen=True, slots=True)
class DirectOutput:
    """An output with nothing to overlap: each batch is expanded as it is delivered."""

    arrays: Arrays

    @property
    def transfers(self) -> bool:
        return False

    def prepare(self, batch: HostBatch) -> Any:
        return batch.expand(self.arrays)

    def hand_over(self, prepared: Any) -> Any:
        return prepared
