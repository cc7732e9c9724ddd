"""Grain's `MapDataset` over a source of raw rows, with its global shuffle."""

import grain
from absl import flags

from benchmarks.compare.job import BATCH_SIZE, Job
from benchmarks.compare.loaders import Running, shifted, stack
from benchmarks.compare.loaders.sources import BucketRows, MappedRows

REMOTE_IMPORTS = ("obstore.store",)

flags.FLAGS.mark_as_parsed()


def start(job: Job) -> Running:
    threads, workers = job.options["threads"], job.options["workers"]
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=8 * threads)
    if job.is_remote:  # Threads take a row each, so that many requests are in flight at once.
        rows = grain.MapDataset.source(BucketRows(job)).shuffle(seed=0).to_iter_dataset(reading)
        batches = rows.batch(BATCH_SIZE, drop_remainder=True, batch_fn=stack)
    else:
        rows = grain.MapDataset.source(MappedRows(job)).shuffle(seed=0)
        batches = rows.batch(BATCH_SIZE, drop_remainder=True, batch_fn=stack)
        batches = batches.to_iter_dataset(reading)
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, 8))
    iterator = iter(batches)
    if job.state is not None:
        iterator.set_state(job.state)
    return Running(shifted(iterator), lambda _: iterator.get_state())
