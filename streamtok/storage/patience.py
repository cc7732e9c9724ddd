"""The one retry loop, for mounts and stores alike: jittered back-off, within `patience_s`."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from streamtok.errors import StorageError
from streamtok.storage.files import Store, Traffic

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 8.0
_WARN_AFTER_S, _WARN_EVERY_S = 2.0, 30.0

_log = logging.getLogger("streamtok")


class TransientError(Exception):
    """A failure that trying again may cure."""

    def __init__(
        self, reason: str, *, path: str = "", lost_s: float = 0.0, wait_s: float = 0.0
    ) -> None:
        super().__init__(reason)
        self.path = path
        self.lost_s = lost_s
        """How long the attempt waited in vain."""
        self.wait_s = wait_s
        """How long the store asked to be left alone."""


class Patience:
    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store = store
        self._traffic = traffic
        self._jitter = random.Random()  # Not the global generator, which the trainer has seeded.
        self._warned_at = -math.inf

    async def repeat(self, attempt: Callable[[float], Awaitable[T]]) -> T:
        """Call `attempt`, with the seconds lost so far, while it raises `TransientError`.

        Time is added up, not read off a clock, so that a job which its scheduler suspended wakes
        with its patience intact.
        """
        patience_s = self._store.patience_s
        waited_s, pause_s, attempts = 0.0, _FIRST_PAUSE_S, 0
        while True:
            try:
                return await attempt(waited_s)
            except TransientError as error:
                url, reason, wait_s = self._store.url(error.path), str(error), error.wait_s
                waited_s += error.lost_s
            attempts += 1
            if waited_s >= patience_s:
                gave_up = StorageError(
                    f"Gave up on {url} after {waited_s:.0f} s and {attempts} "
                    f"attempt{'s' * (attempts > 1)}. The last failure: {reason}. Check the store "
                    "and the network, or pass a larger patience_s to open_corpus."
                )
                raise self._store.with_note(gave_up)
            is_news = time.monotonic() - self._warned_at >= _WARN_EVERY_S
            if is_news and waited_s + wait_s >= min(_WARN_AFTER_S, patience_s / 4):
                self._warned_at = time.monotonic()
                trouble = f"Reading {url} has been failing for {waited_s:.0f} s ({reason})."
                _log.warning("%s Retrying for up to %g s in all.", trouble, patience_s)
            self._traffic.retries += 1
            sleep_s = min(wait_s + pause_s * self._jitter.uniform(0.5, 1.0), patience_s - waited_s)
            await asyncio.sleep(sleep_s)
            waited_s += sleep_s
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
