"""streamtok, with every option at its default."""

import importlib

import anyio

from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN, Job
from benchmarks.compare.loaders import Running
from streamtok import Pipeline, open_corpus, windows

REMOTE_IMPORTS = ("fsspec.config", "streamtok.storage.remote.s3")

anyio.run(anyio.sleep, 0)  # Imports its asyncio backend off the clock.
importlib.import_module("streamtok.outputs.to_torch")


def start(job: Job) -> Running:
    # A folder with two links to one file is refused, but a list says that they are meant.
    corpus = open_corpus(job.shards if job.has_links else job.source, dtype="uint16")
    pipeline = Pipeline(windows(corpus, SEQ_LEN), BATCH_SIZE)
    if job.state is not None:
        pipeline.load_state_dict(job.state)
    pairs = ((batch["inputs"], batch["targets"]) for batch in pipeline)
    return Running(pairs, lambda _: pipeline.state_dict())
