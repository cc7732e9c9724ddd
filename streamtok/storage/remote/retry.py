"""Makes a remote request until it succeeds, fails for good, or the store's patience runs out."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from streamtok.storage.files import Store, Traffic
from streamtok.storage.patience import Patience, TransientError
from streamtok.storage.remote.failures import diagnose
from streamtok.storage.remote.silence import LEAST_SILENCE_S, Attempt, Watch, current_attempt

T = TypeVar("T")

_LEAST_EXCUSED_S = 10.0  # However little patience is left: finding credentials takes a while.


class Retrier:
    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store = store
        self._traffic = traffic
        self._patience = Patience(store, traffic)
        self._watch = Watch()

    def run(self, request: Callable[[], Awaitable[T]], path: str) -> Awaitable[T]:
        return self.run_attempts(partial(Attempt, request), path)

    def run_attempts(self, new_attempt: Callable[[], Attempt[T]], path: str) -> Awaitable[T]:
        return self._patience.repeat(partial(self._try, new_attempt, path))

    async def _try(self, new_attempt: Callable[[], Attempt[T]], path: str, waited_s: float) -> T:
        attempt, left_s = new_attempt(), self._store.patience_s - waited_s
        # Each silence lets the next be twice as long, so that a slow store is slow, not fatal.
        attempt.allowed_s = min(self._watch.allowed_s + waited_s, max(left_s, LEAST_SILENCE_S))
        attempt.most_excused_s = max(left_s, _LEAST_EXCUSED_S)
        self._traffic.requests += 1
        self._watch.add(attempt)
        current_attempt.set(attempt)
        try:
            return await attempt.run()
        except Exception as error:
            failure = diagnose(error, self._store, path)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # It came from inside a library. A task group would take it for a quiet success.
            failure = TransientError("the request was interrupted")
        finally:
            current_attempt.set(None)
            self._watch.remove(attempt)
        if isinstance(failure, TransientError):
            if attempt.fell_silent:
                failure = TransientError(f"no answer for {attempt.silent_s:.0f} s")
            failure.path, failure.lost_s = path, attempt.silent_s
        else:
            failure = self._store.with_note(failure)
        # Raised out here, where Python does not attach the original as its context.
        failure.__context__ = None
        raise failure
