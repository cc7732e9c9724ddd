"""The tokens in each loader's layout, on disk and in a bucket, kept between invocations."""

import json
import mmap
import os
import shutil
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.compare import runner
from benchmarks.compare.job import TOKEN_BYTES, Job
from benchmarks.data import random_shards
from tests.support.s3_server import BUCKET, S3Server, reserve_port

NUM_SHARDS = 10


class Store:
    """A layout's folder appears only once it is complete."""

    def __init__(self, folder: Path, num_tokens: int) -> None:
        self.folder = folder.resolve() / str(num_tokens)
        self.folder.mkdir(parents=True, exist_ok=True)
        raw = self.folder / "raw"
        if not raw.exists():
            with random_shards(num_tokens, NUM_SHARDS) as made:
                shutil.copytree(made, self._unfinished())
            (self.folder / "unfinished").rename(raw)
        self._shards = [raw / f"train_{number}.bin" for number in range(NUM_SHARDS)]
        self.shard_tokens = [shard.stat().st_size // TOKEN_BYTES for shard in self._shards]

    def layout(self, name: str) -> Path:
        """Return the folder of a layout, converting the raw tokens if need be."""
        if not (self.folder / name).exists():
            print(f"Converting for {name}", flush=True)
            unfinished = self._unfinished()
            unfinished.mkdir()
            job = Job(name, str(self.folder / "raw"), "", self.shard_tokens, 0)
            runner.convert(job, unfinished)
            unfinished.rename(self.folder / name)
        return self.folder / name

    def holds(self, row: list[int]) -> bool:
        """Say whether the start of a row is somewhere in the raw tokens."""
        wanted = np.array(row[:64], np.uint16).tobytes()
        for shard in self._shards:
            with shard.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if data.find(wanted) >= 0:
                    return True
        return False

    def recall(self, name: str) -> Any:
        note = self.folder / f"{name}.json"
        return json.loads(note.read_text()) if note.exists() else None

    def remember(self, name: str, value: Any) -> None:
        (self.folder / f"{name}.json").write_text(json.dumps(value, indent=1))

    def _unfinished(self) -> Path:
        shutil.rmtree(self.folder / "unfinished", ignore_errors=True)
        return self.folder / "unfinished"


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache. Caches below the kernel are out of reach."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class KeptBucket(S3Server):
    """A server whose objects outlive it, as uploading takes longer than most runs."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder / self.kind

    def __enter__(self) -> Self:
        (self._folder / "data").mkdir(parents=True, exist_ok=True)
        self._holder = reserve_port()
        self.port = self._holder.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        try:
            self.start()
            self.client = self._connect("s3")
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
        except BaseException:
            self._end_process()
            raise
        return self

    def _clean_up(self) -> None:
        self._end_process()

    def mirror(self, layout: Path) -> str:
        """Upload whatever the bucket lacks of a layout, and return its URL."""
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=f"{layout.name}/"
        )
        held = {entry["Key"] for page in pages for entry in page.get("Contents", [])}
        for path in filter(Path.is_file, layout.iterdir()):
            if (key := f"{layout.name}/{path.name}") not in held:
                with path.open("rb") as body:
                    self.put(f"s3://{BUCKET}/{key}", body)
        return f"s3://{BUCKET}/{layout.name}"

    def files_of(self, layout: Path) -> Path:
        """Return where MinIO keeps a layout's objects."""
        return self._folder / "data" / BUCKET / layout.name
