"""Threads, tasks and the queues between them. Nothing here knows about tokens."""

from streamtok.concurrency.threads import for_each, in_thread, map_concurrently, run_blocking

__all__ = ["for_each", "in_thread", "map_concurrently", "run_blocking"]
