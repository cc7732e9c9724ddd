"""nanoGPT's way: random offsets into memmaps. These stay open, which is faster than reopening."""

import numpy as np
import torch

from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN, Job
from benchmarks.compare.loaders import Pairs, Running


def start(job: Job) -> Running:
    return Running(_pairs(job))


def _pairs(job: Job) -> Pairs:
    maps = [np.memmap(shard, np.uint16, "r") for shard in job.shards]
    span = min(job.shard_tokens) - SEQ_LEN

    def stack(places: list[tuple[int, int]], shift: int) -> torch.Tensor:
        rows = [maps[shard][at + shift : at + shift + SEQ_LEN] for shard, at in places]
        return torch.stack([torch.from_numpy(row.astype(np.int64)) for row in rows])

    for _ in range(job.epoch_batches):
        draws = torch.randint(len(maps) * span, (BATCH_SIZE,)).tolist()
        places = [divmod(draw, span) for draw in draws]
        yield stack(places, 0), stack(places, 1)
