"""Mosaic's `StreamingDataset` over uncompressed MDS shards of the default size."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.compare.job import BATCH_SIZE, Job
from benchmarks.compare.loaders import Running, shifted, stack, whole_rows

REMOTE_IMPORTS = ("boto3", "boto3.s3.transfer")
# As many rows as streamtok mixes at once. The default would download most shards before starting.
SHUFFLE_BLOCK_ROWS = 49_152


def _import_streaming() -> ModuleType:
    """Leave out its sample data sets, and so torchvision and transformers: tokens use neither."""
    for name in ("streaming.text", "streaming.vision", "streaming.multimodal"):
        sys.modules[name] = ModuleType(name)
    unused = type("Unused", (), {})
    for name in ("feature_extraction_utils", "tokenization_utils_base"):
        stand_in = SimpleNamespace(BatchFeature=unused, BatchEncoding=unused)
        sys.modules[f"transformers.{name}"] = stand_in
    import streaming

    return streaming


streaming = _import_streaming()


def convert(shards: list[str], folder: str) -> None:
    with streaming.MDSWriter(out=folder, columns={"tokens": "bytes"}) as writer:
        for shard in shards:
            for row in whole_rows(shard):
                writer.write({"tokens": row.tobytes()})


def start(job: Job) -> Running:
    dataset = streaming.StreamingDataset(
        remote=job.source if job.is_remote else None,
        local=f"{job.scratch}/shards" if job.is_remote else job.source,
        batch_size=BATCH_SIZE,
        shuffle=True,
        shuffle_block_size=SHUFFLE_BLOCK_ROWS,
        num_canonical_nodes=1,
        predownload=job.options.get("ahead"),
    )
    # Forked workers would share the socket that fetched the index, and one could hang on it.
    for stream in dataset.streams:
        stream._downloader.clean_up()
    if job.state is not None:
        dataset.load_state_dict(job.state)
    loader = streaming.StreamingDataLoader(
        dataset, BATCH_SIZE, num_workers=job.options["workers"], collate_fn=_collate, drop_last=True
    )
    return Running(shifted(loader), lambda count: dataset.state_dict(count * BATCH_SIZE, False))


def _collate(samples: list[dict[str, Any]]) -> np.ndarray:
    return stack([np.frombuffer(sample["tokens"], np.uint16) for sample in samples])
