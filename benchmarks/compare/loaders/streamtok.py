"""streamtok, with every option at its default."""

import anyio

import streamtok as st
from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN, Job
from benchmarks.compare.loaders import Running

REMOTE_IMPORTS = ("aiohttp", "s3fs")

anyio.run(anyio.sleep, 0)  # Imports its asyncio backend off the clock.


def start(job: Job) -> Running:
    corpus = st.open_corpus(job.source, dtype="uint16")
    pipeline = st.Pipeline(st.windows(corpus, SEQ_LEN), BATCH_SIZE)
    if job.state is not None:
        pipeline.load_state_dict(job.state)
    pairs = ((batch["inputs"], batch["targets"]) for batch in pipeline)
    return Running(pairs, lambda _: pipeline.state_dict())
