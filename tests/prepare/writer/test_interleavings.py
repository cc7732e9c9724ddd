"""Three writers take turns at random between any two calls to the folder, and some are killed."""

import random
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamtok as st
from streamtok.prepare.writer import locks
from tests.prepare.writer.helpers import Killed, names_in, seen, wrap_methods
from tests.prepare.writer.test_rivals import SMALL, succeeds

OLD = [[9, 9]] * 2
WRITES = [[[0, 0]], [[1, 1]] * 2, [[2, 2]] * 3]
SEEDS = range(20)


class Turns:
    """Lets one writer run at a time, in an order that the seed decides."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._mean_turn = self._random.choice([3, 15, 40])
        self._calls_to_live = [self._random.randrange(20, 300) for _ in WRITES]
        self._gates = {number: threading.Semaphore(0) for number in range(len(WRITES))}
        self._thread = threading.local()
        self._pass_on()

    def run(self, number, write):
        """Return what `write` does, or None if it is killed."""
        self._thread.number = number
        self._gates[number].acquire()
        try:
            return write()
        except Killed:
            return None
        finally:
            del self._gates[number]
            self._pass_on()

    def before(self, real):
        def method(*arguments):
            number = self._thread.number
            if self._random.randrange(self._mean_turn) == 0:
                self._pass_on()
                self._gates[number].acquire()
            self._calls_to_live[number] -= 1
            if self._calls_to_live[number] < 0:
                raise Killed
            return real(*arguments)

        return method

    def _pass_on(self):
        if self._gates:
            self._random.choice([*self._gates.values()]).release()


def write_in_turns(folder, seed, overwrite):
    turns = Turns(seed)

    def write(number):
        return turns.run(number, lambda: succeeds(folder, WRITES[number], overwrite=overwrite))

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(WRITES)) as writers:
        patch.setattr(locks, "POLL_S", 0)
        calls = ("files", "read", "create", "put", "put_first", "move", "remove")
        wrap_methods(patch, turns.before, *calls)
        return [*writers.map(write, range(len(WRITES)))]


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("overwrite", [True, False])
def test_the_folder_ends_with_one_whole_corpus_however_writers_interleave(
    tmp_path, is_local, overwrite
):
    for seed in SEEDS:
        folder = f"{tmp_path if is_local else 'memory://turns'}/{secrets.token_hex(4)}"
        if overwrite:
            st.write(folder, OLD, **SMALL)
        outcomes = write_in_turns(folder, seed, overwrite)
        possible = [WRITES[n] for n, outcome in enumerate(outcomes) if outcome is not False]
        if None in outcomes:
            if succeeds(folder, OLD):  # Or else it completes a swap that was killed.
                assert not overwrite and True not in outcomes, seed
            possible = [*WRITES] if True in outcomes else [*WRITES, OLD]
        else:
            assert len(names_in(folder, {})) == 1 + 3 * len(seen(folder)), seed
        assert seen(folder) in possible, seed
        assert overwrite or outcomes.count(True) <= 1, seed
