"""Rows of raw shards, for the loaders that leave reading to their user."""

import os
from bisect import bisect
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from benchmarks.compare.job import ROW_TOKENS, TOKEN_BYTES, Job
from benchmarks.compare.loaders import whole_rows


class MappedRows:
    """Files are opened on first use, so that workers are not sent their contents."""

    def __init__(self, job: Job) -> None:
        self._shards = job.shards
        self._starts = [0, *accumulate(tokens // ROW_TOKENS for tokens in job.shard_tokens)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)})"  # Grain compares it on resuming.

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> np.ndarray:
        shard = bisect(self._starts, index) - 1
        return self._maps[shard][index - self._starts[shard]]

    @cached_property
    def _maps(self) -> list[np.ndarray]:
        return [whole_rows(shard) for shard in self._shards]


class BucketRows(MappedRows):
    """One request per row through obstore, which costs less CPU than boto3 or s3fs."""

    def __getitem__(self, index: int) -> np.ndarray:
        shard = bisect(self._starts, index) - 1
        key, size = self._shards[shard].split("/", 3)[3], ROW_TOKENS * TOKEN_BYTES
        data = self._store.get_range(key, start=(index - self._starts[shard]) * size, length=size)
        return np.frombuffer(data, np.uint16)

    @cached_property
    def _store(self) -> Any:
        from obstore.store import S3Store

        bucket, endpoint = self._shards[0].split("/")[2], os.environ["AWS_ENDPOINT_URL"]
        return S3Store(bucket, endpoint=endpoint, client_options={"allow_http": True})
