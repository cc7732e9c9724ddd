"""The one retry layer: a deadline for each attempt, jittered back-off, and overall patience."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from streamtok.errors import StorageError, name_some
from streamtok.storage.files import Store, Traffic
from streamtok.storage.remote.failures import TransientError, diagnose

T = TypeVar("T")

DEADLINE_S = 5.0
_SHORTEST_DEADLINE_S = 2.0
_SLOWEST_BYTES_PER_S = 256 << 10
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 8.0
_WARN_AFTER_S = 2.0
_WARN_EVERY_S = 30.0

_log = logging.getLogger("streamtok")


class Retrier:
    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store = store
        self._traffic = traffic
        self._jitter = random.Random()  # Not the global generator, which the trainer has seeded.
        self._warned_at = -math.inf

    async def run(
        self,
        attempt: Callable[[], Awaitable[T]],
        path: str,
        *,
        size: int = 0,
        deadline_s: float = DEADLINE_S,
    ) -> T:
        """Repeat `attempt` until it succeeds, fails for good, or the store's patience runs out.

        An attempt gets `deadline_s` plus time for `size` bytes, and the next gets twice that if it
        was not enough, so that a slow link is slow rather than fatal.
        """
        patience_s = self._store.patience_s
        waited_s, pause_s, attempts = 0.0, _FIRST_PAUSE_S, 0
        while True:
            allowed_s = min(deadline_s, max(patience_s - waited_s, _SHORTEST_DEADLINE_S))
            allowed_s += size / _SLOWEST_BYTES_PER_S
            self._traffic.requests += 1
            started = time.monotonic()
            try:
                async with asyncio.timeout(allowed_s) as deadline:
                    return await attempt()
            except Exception as error:
                failure = diagnose(error, self._store, path)
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                # It came from inside a library. A task group would take it for a quiet success.
                failure = TransientError("the request was interrupted")
            # Raised out here, where Python does not attach the original as its context.
            if isinstance(failure, StorageError):
                failure.__context__ = None
                raise self._with_note(failure)
            if deadline.expired():
                failure = TransientError(f"no full answer within {allowed_s:.0f} s")
                deadline_s = 2 * allowed_s

            attempts += 1
            # Capped, so that a job which its scheduler suspended wakes with its patience intact.
            waited_s += min(time.monotonic() - started, allowed_s)
            if waited_s >= patience_s:
                gave_up = StorageError(
                    f"Gave up on {self._store.url(path)} after {waited_s:.0f} s and {attempts} "
                    f"attempt{'s' * (attempts > 1)}. The last failure: {failure}. Check the store "
                    "and the network, or pass a larger patience_s to open_corpus."
                )
                raise self._with_note(gave_up)
            self._warn(path, failure, waited_s)
            self._traffic.retries += 1
            pause_s = min(pause_s, _LONGEST_PAUSE_S)
            sleep_s = failure.retry_after_s + pause_s * self._jitter.uniform(0.5, 1.0)
            sleep_s = min(sleep_s, patience_s - waited_s)
            await asyncio.sleep(sleep_s)
            waited_s += sleep_s
            pause_s *= 2

    def _with_note(self, error: StorageError) -> StorageError:
        if not self._store.left_out:
            return error
        return type(error)(
            f"{error} This corpus came from a pickle, which leaves out secrets "
            f"({name_some(sorted(self._store.left_out))}). Put credentials in the environment, or "
            "call open_corpus again with them and load the old pipeline's state_dict() into a "
            "new one."
        )

    def _warn(self, path: str, failure: TransientError, waited_s: float) -> None:
        patience_s, now = self._store.patience_s, time.monotonic()
        is_lasting = waited_s + failure.retry_after_s >= min(_WARN_AFTER_S, patience_s / 4)
        if is_lasting and now - self._warned_at >= _WARN_EVERY_S:
            self._warned_at = now
            _log.warning(
                "Reading %s has been failing for %.0f s (%s). Retrying for up to %g s in all.",
                *(self._store.url(path), waited_s, str(failure), patience_s),
            )
