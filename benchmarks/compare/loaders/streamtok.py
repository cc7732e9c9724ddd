"""streamtok, with every option at its default."""

import anyio

from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN, Job
from benchmarks.compare.loaders import Running
from streamtok import Pipeline, open_corpus, windows

REMOTE_IMPORTS = ("aiohttp", "obstore.store", "s3fs")

anyio.run(anyio.sleep, 0)  # Imports its asyncio backend off the clock.


def start(job: Job) -> Running:
    corpus = open_corpus(job.source, dtype="uint16")
    pipeline = Pipeline(windows(corpus, SEQ_LEN), BATCH_SIZE)
    if job.state is not None:
        pipeline.load_state_dict(job.state)
    pairs = ((batch["inputs"], batch["targets"]) for batch in pipeline)
    return Running(pairs, lambda _: pipeline.state_dict())
