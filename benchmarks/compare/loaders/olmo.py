"""OLMo-core's fixed-length data set and loader, on the raw shards."""

from typing import Any

import torch
from olmo_core.data import NumpyFSLDataLoader, NumpyFSLDataset
from olmo_core.io import _get_s3_client

from benchmarks.compare.job import BATCH_SIZE, ROW_TOKENS, Job
from benchmarks.compare.loaders import Running, shifted
from benchmarks.data import VOCAB_SIZE

REMOTE_IMPORTS = ("boto3",)


def start(job: Job) -> Running:
    dataset = NumpyFSLDataset(
        *job.shards,
        sequence_length=ROW_TOKENS,
        pad_token_id=0,
        eos_token_id=0,
        vocab_size=VOCAB_SIZE,
    )
    dataset.prepare()
    loader = NumpyFSLDataLoader(
        dataset,
        collator=_collate,
        global_batch_size=BATCH_SIZE * ROW_TOKENS,
        work_dir=job.scratch,
        num_workers=job.options["workers"],
        num_threads=job.options["threads"],
    )
    if job.state is not None:
        loader.load_state_dict(job.state)
    loader.reshuffle(epoch=1, in_memory=True)
    if job.is_remote:
        # Forked workers would share open connections, and get each other's rows. Its trainer
        # spawns them instead, which would put importing torch on the clock.
        _get_s3_client("s3").close()
    return Running(shifted(batch["input_ids"] for batch in loader), lambda _: loader.state_dict())


def _collate(samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Its own collator would pad each row, which rows of one length don't need."""
    return {"input_ids": torch.utils.data.default_collate([row["input_ids"] for row in samples])}
