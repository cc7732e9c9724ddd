"""How many parts a job has, and how Ray runs them."""

import logging
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

from streamtok.errors import StorageError, StreamtokError, needing_extra
from streamtok.prepare.tokenizing.engines import MismatchError
from streamtok.prepare.tokenizing.inputs import Input
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.sources import Source
from streamtok.prepare.writer.jobs import Job
from streamtok.progress import progress

_PART_BYTES, _PART_RECORDS = 256 << 20, 50_000
_FEWEST_PARTS, _MOST_PARTS = 8, 2048
_RETRIES = 10


def count_parts(sources: Sequence[Source], options: Options) -> int:
    """It depends on the input alone, so that a job can continue on a cluster of another size."""
    if not options.ray:
        return options.part[1] if options.part else 1
    part_size = _PART_BYTES if isinstance(sources[0], Input) else _PART_RECORDS
    return min(max(_FEWEST_PARTS, sum(each.size for each in sources) // part_size), _MOST_PARTS)


def run_on_ray(write: Callable[[int], Any], job: Job, address: bool | str) -> list[Any]:
    """Return what `write` gives for each part. Ray starts a task again if its worker is lost."""
    with needing_extra("ray", "Running on Ray"):
        import ray
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                where = address if isinstance(address, str) else None
                ray.init(where, include_dashboard=False, logging_level=logging.WARNING)
            except (ConnectionError, ValueError) as error:
                raise StreamtokError(f"Could not reach the Ray cluster: {error}") from error
            stack.callback(ray.shutdown)
        remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_part)
        # This pickler keeps a store's credentials, which the workers need.
        shared = ray.put(bytes(ForkingPickler.dumps((write, job))))
        tasks = waiting = [remote.remote(shared, number) for number in range(job.num_parts)]
        try:
            with progress("Tokenizing on Ray", len(tasks)) as advance:
                while waiting:
                    (done,), waiting = ray.wait(waiting)
                    if isinstance(failure := ray.get(done), Exception):
                        raise failure
                    advance(1)
            return ray.get(tasks)
        except ray.exceptions.RayError as error:
            raise StreamtokError(f"Ray failed. Run the job again to continue. {error}") from error
        finally:
            for task in waiting:
                ray.cancel(task, force=True)
            ray.wait(waiting, num_returns=len(waiting), timeout=60)


@lru_cache(1)
def _unpickled(shared: bytes) -> Any:
    """A worker builds the tokenizer once for all its parts."""
    return pickle.loads(shared)


def _run_part(shared: bytes, number: int) -> Any:
    """Our own errors are returned, so that the user sees them without Ray's wrapping."""
    os.environ.setdefault("RAYON_NUM_THREADS", "1")  # Ray runs a task for each core.
    write, job = _unpickled(shared)
    try:
        if not job.drafts.files():
            raise StorageError(f"A worker cannot see {job.folder.url()}. Use shared storage.")
        return write(number)
    except (StreamtokError, MismatchError, ValueError) as error:
        return error
