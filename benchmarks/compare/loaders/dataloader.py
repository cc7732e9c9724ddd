"""A shuffling `DataLoader` over mapped rows, tuned by hand: rows stay uint16 until delivery."""

from torch.utils.data import DataLoader

from benchmarks.compare.job import BATCH_SIZE, Job
from benchmarks.compare.loaders import Running, shifted, stack
from benchmarks.compare.loaders.sources import MappedRows


def start(job: Job) -> Running:
    loader = DataLoader(
        MappedRows(job),
        BATCH_SIZE,
        shuffle=True,
        drop_last=True,
        collate_fn=stack,
        num_workers=job.options["workers"],
    )
    return Running(shifted(loader))
