"""Opening a bucket waits for few replies in turn, since each is tens of milliseconds away."""

import asyncio
from collections import Counter

import pytest

import streamtok as st
from streamtok.storage.remote.backend import RemoteBackend
from tests.formats import writers as w

PARTS = [w.documents(lengths=[50_000 + 999 * n, 7], seed=n) for n in range(5)]
WRITERS = {
    "raw": lambda folder, n: w.raw(folder / f"train_{n}.bin", PARTS[n]),
    "npy": lambda folder, n: w.npy(folder / f"train_{n}.npy", PARTS[n]),
    "llmc": lambda folder, n: w.llmc(folder / f"train_{n}.bin", PARTS[n]),
    "datatrove": lambda folder, n: w.datatrove(folder / f"train_{n}.ds", PARTS[n]),
    "megatron": lambda folder, n: w.megatron(folder / f"train_{n}", PARTS[n]),
    "streamtok": lambda folder, n: st.write(folder / f"{n}", PARTS[n], dtype="uint16", name="web"),
    "names": lambda folder, n: st.write(folder, PARTS[n], dtype="uint16", name=f"train_{n}"),
}


@pytest.fixture
def trips(monkeypatch):
    """Count the requests, and the longest chain of calls that each began after the last ended."""
    counts, running = Counter(), Counter()

    def counted(method):
        async def call(self, *arguments, **options):
            depth = counts["depth"] + 1
            counts["requests"] += len(arguments[0]) if method.__name__ == "fetch" else 1
            running[depth] += 1
            try:
                await asyncio.sleep(0.15)  # Lets all that wait for nothing begin.
                result = await method(self, *arguments, **options)
            finally:
                running[depth] -= 1
            # Replies come together, or what follows a slow one would seem a later round.
            while running[depth]:
                await asyncio.sleep(0.01)
            counts["depth"] = max(counts["depth"], depth)
            return result

        return call

    for name in ("stat", "list", "fetch"):
        monkeypatch.setattr(RemoteBackend, name, counted(getattr(RemoteBackend, name)))
    return counts


@pytest.mark.parametrize("format", WRITERS)
def test_opening_takes_a_listing_the_headers_and_a_sample(tmp_path, s3, trips, format):
    for number in range(len(PARTS)):
        WRITERS[format](tmp_path, number)
    url, local = s3.upload(tmp_path), st.open_corpus(tmp_path, dtype="uint16")
    name = local.shards[0].url.rpartition("/")[2]
    for ending in ("", "/", "/train_*.bin", f"/{name}") if format == "raw" else ("",):
        trips.clear()
        corpus = st.open_corpus(url + ending, dtype="uint16", storage_options=s3.storage_options)
        # A file's name is looked up first. A Megatron index's header says where its two ends are.
        assert trips["depth"] <= 3 + ("." in ending) + (format == "megatron"), ending
        assert trips["requests"] <= 2 + 32 + 9 * len(PARTS)
        here = st.open_corpus(f"{tmp_path}{ending}", dtype="uint16")
        assert corpus.fingerprint == here.fingerprint
