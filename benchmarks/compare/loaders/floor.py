"""No reading or shuffling: only widening one batch into the same two arrays, over and over."""

from pathlib import Path

from benchmarks.compare.job import Job
from benchmarks.compare.loaders import Running
from benchmarks.local import floor


def start(job: Job) -> Running:
    return Running(floor(Path(job.shards[0]), job.epoch_batches))
