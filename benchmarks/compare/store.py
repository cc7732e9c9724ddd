"""The tokens in each loader's layout, kept between invocations."""

import json
import mmap
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare import runner
from benchmarks.compare.job import TOKEN_BYTES, Job
from benchmarks.data import random_shards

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

    def layout(self, name: str, copies: int = 1) -> Path:
        """Return the folder of a layout, converting the raw tokens if need be.

        With `copies`, it holds that many hard links to each raw shard.
        """
        folder = self.folder / (name if copies == 1 else f"{name}-x{copies}")
        if not folder.exists():
            unfinished = self._unfinished()
            unfinished.mkdir()
            if copies == 1:
                print(f"Converting for {name}", flush=True)
                runner.convert(Job(name, str(self.folder / "raw"), self.shard_tokens), unfinished)
            else:
                for number, shard in enumerate(self._shards * copies):
                    (unfinished / f"train_{number}.bin").hardlink_to(shard)
            unfinished.rename(folder)
        return folder

    def holds(self, row: list[int]) -> bool:
        """Say whether a row is in the raw tokens. It may span two shards, so one half will do."""
        halves = [half.tobytes() for half in np.split(np.array(row, np.uint16), 2)]
        for shard in self._shards:
            with shard.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if any(data.find(half) >= 0 for half in halves):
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
