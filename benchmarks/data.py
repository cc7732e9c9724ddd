"""Token files for benchmarks, made in a temporary folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

VOCAB_SIZE = 50_257


@contextmanager
def random_shards(num_tokens: int, num_shards: int, dtype: str = "uint16") -> Iterator[Path]:
    """Yield a folder of `train_*.bin` files of random tokens."""
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as folder:
        for number in range(num_shards):
            size = (number + 1) * num_tokens // num_shards - number * num_tokens // num_shards
            with open(Path(folder, f"train_{number}.bin"), "wb") as file:
                for done in range(0, size, 1 << 24):
                    count = min(1 << 24, size - done)
                    generator.integers(VOCAB_SIZE, size=count, dtype=dtype).tofile(file)
        yield Path(folder)


def warm(folder: Path) -> None:
    """Read every file once, as idle pages can leave the cache within minutes."""
    buffer = bytearray(1 << 22)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
