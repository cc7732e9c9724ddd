"""The I/O: concurrent stages that decide how soon a batch arrives, never what is in it.

    plan -> blocks -> batches -> user stages -> transfer -> handoff

Each stage is a generator, and bounded queues join them. Workers run the batch stage; the others are
async, on one private event loop. An error travels down the same queues as the data, so every batch
before it is still delivered.
"""

from streamtok.engine.engine import Engine
from streamtok.engine.job import Buffering, Job
from streamtok.engine.stats import Meter, Stats

__all__ = ["Buffering", "Engine", "Job", "Meter", "Stats"]
