"""The I/O: concurrent stages that decide how soon a batch arrives, never what is in it.

    plan -> fetch -> batch -> user stages -> transfer -> handoff

They run on one private event loop, joined by bounded streams. A failure travels down the same
streams as the data, so every batch before it is still delivered.
"""

from streamtok.engine.engine import Engine
from streamtok.engine.job import Buffering, Job
from streamtok.engine.stats import Meter, Stats

__all__ = ["Buffering", "Engine", "Job", "Meter", "Stats"]
