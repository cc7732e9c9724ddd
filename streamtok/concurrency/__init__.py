"""Threads, tasks and the queues between them. Nothing here knows about tokens."""

from streamtok.concurrency.handoff import Countdown, Credits, Empty, Handoff, work_in_order
from streamtok.concurrency.tasks import Ahead, Budget, Work, for_each, map_concurrently
from streamtok.concurrency.threads import LoopThread, in_thread, root_cause, run_blocking

__all__ = [
    "Ahead",
    "Budget",
    "Countdown",
    "Credits",
    "Empty",
    "Handoff",
    "LoopThread",
    "Work",
    "for_each",
    "in_thread",
    "map_concurrently",
    "root_cause",
    "run_blocking",
    "work_in_order",
]
