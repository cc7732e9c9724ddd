"""LitData, as in its guide to LLM pre-training: `TokensLoader`, and that guide's chunk size."""

import numpy as np
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache, downloader

from benchmarks.compare.job import BATCH_SIZE, ROW_TOKENS, Job
from benchmarks.compare.loaders import Running, shifted, stack, whole_rows

REMOTE_IMPORTS = ("boto3", "boto3.s3.transfer", "obstore.store")
CHUNK_ROWS = 8012

# Its fast downloader has no setting for an endpoint without TLS.
downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def convert(shards: list[str], folder: str) -> None:
    cache = Cache(folder, chunk_size=CHUNK_ROWS * ROW_TOKENS, item_loader=TokensLoader())
    for index, row in enumerate(row for shard in shards for row in whole_rows(shard)):
        cache[index] = np.array(row)
    cache.done()
    cache.merge()


def start(job: Job) -> Running:
    dataset = StreamingDataset(
        job.source,
        cache_dir=job.scratch if job.is_remote else None,
        item_loader=TokensLoader(ROW_TOKENS),
        shuffle=True,
        drop_last=True,
        max_pre_download=job.options.get("ahead", 2),
    )
    loader = StreamingDataLoader(
        dataset, batch_size=BATCH_SIZE, num_workers=job.options["workers"], collate_fn=stack
    )
    if job.state is not None:
        loader.load_state_dict(job.state)
    return Running(shifted(loader), lambda _: loader.state_dict())
