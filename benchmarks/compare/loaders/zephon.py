"""Zephon over LitData's chunks of tokens, as it reads no raw shards. A bucket needs its cache."""

import importlib

from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

from benchmarks.compare.job import BATCH_SIZE, Job
from benchmarks.compare.loaders import Running, shifted, stack

REMOTE_IMPORTS = ("obstore.store",)

for name in ("litdata", "litdata_support.arrow", "litdata_support.pytree"):
    importlib.import_module(f"zephon._internal.io.formats.{name}")  # Otherwise on the clock.
importlib.import_module("litdata")


def start(job: Job) -> Running:
    # Its guide suggests mixing eight shards, which would all be needed for the first batch.
    work = StaticMixtureWorkSource(
        [Dataset.from_path("train", job.source)],
        MixtureSpec({"train": 1.0}),
        chunk_size=2048,  # A resumed run replays a chunk. The default of 16,384 is no faster.
        shuffle_within_shard=True,
        exhausted_policy="stop",
    )
    pipeline = Pipeline(work).fetch(parallelism=1, max_batch=256)  # More would share the GIL.
    if job.is_remote:
        pipeline = pipeline.prefetch(job.options.get("ahead", 1024))
        pipeline = pipeline.options(io_options={"cache": {"enabled": True, "root": job.scratch}})
    pipeline = pipeline.batch(BATCH_SIZE).options(
        runner=job.options["runner"],
        mtp_mode=job.options.get("subprocess", False),
    )
    if job.state is not None:
        pipeline.restore(job.state)
    batches = (stack([record.payload for record in batch.records]) for batch in pipeline)
    return Running(shifted(batches), lambda _: pipeline.checkpoint())
