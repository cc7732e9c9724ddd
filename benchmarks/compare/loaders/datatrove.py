"""datatrove's folder data set, read in sequence as it asks. It expects rows shuffled beforehand."""

from typing import Any

import numpy as np
import torch
from datatrove.utils.dataset import DatatroveFolderDataset
from torch.utils.data import DataLoader

from benchmarks.compare.job import BATCH_SIZE, ROW_TOKENS, SEQ_LEN, Job
from benchmarks.compare.loaders import Running, shifted

REMOTE_IMPORTS = ("aiohttp", "s3fs")


def start(job: Job) -> Running:
    def open_dataset() -> DatatroveFolderDataset:
        return DatatroveFolderDataset(job.source, SEQ_LEN, filename_pattern="*.bin", shuffle=True)

    # Each worker has a run of rows to itself, or all of them would fetch every byte.
    workers = job.options["workers"]
    runs = max(1, workers)
    run_batches = sum(tokens // ROW_TOKENS for tokens in job.shard_tokens) // BATCH_SIZE // runs
    steps = range(job.state or 0, runs * run_batches)
    starts = [(step % runs * run_batches + step // runs) * BATCH_SIZE for step in steps]
    loader = DataLoader(
        _Batches(open_dataset), None, sampler=starts, num_workers=workers, collate_fn=np.asarray
    )
    return Running(shifted(loader), lambda count: count)


class _Batches:
    """Opens the data set in the worker, as an s3fs file system does not survive a fork."""

    def __init__(self, open_dataset: Any) -> None:
        self._open_dataset, self._dataset = open_dataset, None

    def __getitem__(self, start: int) -> np.ndarray:
        if self._dataset is None:
            self._dataset = self._open_dataset()
        rows = [self._dataset[row]["input_ids"] for row in range(start, start + BATCH_SIZE)]
        batch = torch.stack(rows).numpy()
        return batch if torch.utils.data.get_worker_info() is None else batch.astype(np.uint16)
