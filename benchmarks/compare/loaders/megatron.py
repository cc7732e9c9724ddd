"""Megatron-core's `GPTDataset` without attention masks, resumed by count as its trainer does.

Each shard is one document, so a row is one read. Real documents would be slower.
"""

# ruff: noqa: E402
import typing
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import typing_extensions

typing.override = typing_extensions.override  # All that it lacks under Python 3.11.

from megatron.core.datasets import helpers  # noqa: F401  Otherwise imported on the clock.
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.object_storage_utils import ObjectStorageConfig
from megatron.core.datasets.utils import Split
from torch.utils.data import DataLoader

from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN, Job
from benchmarks.compare.loaders import Running
from benchmarks.data import VOCAB_SIZE

REMOTE_IMPORTS = ("boto3", "boto3.s3.transfer")
# At the default of 256 MiB, nearly every shuffled row would fetch that much.
RANGE_BYTES = 4096


def convert(shards: list[str], folder: str) -> None:
    builder = IndexedDatasetBuilder(f"{folder}/train.bin", np.uint16)
    for shard in shards:
        tokens = np.fromfile(shard, np.uint16)
        builder.add_document(tokens, [len(tokens)])
    builder.finalize(f"{folder}/train.idx")


def start(job: Job) -> Running:
    prefix = f"{job.source}/train"
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=SEQ_LEN,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=job.scratch,
        tokenizer=SimpleNamespace(vocab_size=VOCAB_SIZE, eod=0, unique_identifiers="none"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    bucket = ObjectStorageConfig(job.scratch, RANGE_BYTES) if job.is_remote else None
    indexed = IndexedDataset(prefix, mmap=not job.is_remote, object_storage_config=bucket)
    documents = np.arange(len(indexed), dtype=np.int32)
    dataset = GPTDataset(indexed, prefix, documents, None, Split.train, config)
    loader = DataLoader(
        dataset,
        BATCH_SIZE,
        sampler=range((job.state or 0) * BATCH_SIZE, len(dataset)),
        drop_last=True,
        collate_fn=_collate,
        num_workers=job.options["workers"],
    )
    return Running((tuple(batch) for batch in loader), lambda count: count)


def _collate(samples: list[dict[str, Any]]) -> torch.Tensor:
    """Leave out the loss mask and positions, and send the rest from a worker as one tensor."""
    rows = [sample[key] for key in ("tokens", "labels") for sample in samples]
    return torch.utils.data.default_collate(rows).view(2, BATCH_SIZE, SEQ_LEN)
