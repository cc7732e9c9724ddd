"""What balance=True gains and costs: time over an even split, padding, CPU time, and traffic."""

import argparse
import os
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

import streamtok as st
from streamtok.engine.dealing import dealt
from streamtok.storage import with_session
from tests.support.fault_proxy import FaultProxy
from tests.support.s3_server import S3Server

EVEN_LENGTH = 28_000  # Where attention costs as much as the rest of a Llama-8B layer.
LENGTHS = {8192: (6.5, 1.3), 32_768: (7.3, 1.5), 131_072: (8.5, 1.6)}
CHATS = (6, 0.9)


def lognormal_tokens(mu: float, sigma: float, num_tokens: int) -> np.ndarray:
    """Return ones, with a zero at the end of each document."""
    lengths = np.random.default_rng(0).lognormal(mu, sigma, num_tokens // 100).astype(int) + 2
    ends, tokens = np.cumsum(lengths), np.ones(num_tokens, np.uint16)
    tokens[ends[ends < num_tokens]] = 0
    return tokens


def located_lengths(rows: st.Rows, batch_size: int, steps: int, **options: object) -> list:
    """Return the lengths of each row's documents, by step, rank and row."""
    pipeline = st.Pipeline(rows, batch_size, rank=0, output="numpy", **options)
    return [
        [
            [
                np.array([span.num_tokens - 1 for span in origin.spans])
                for origin in pipeline.locate(step, rank=rank)
            ]
            for rank in range(pipeline.world_size)
        ]
        for step in range(steps)
    ]


def times_over_even(width: int, steps: int) -> None:
    tokens = lognormal_tokens(*LENGTHS[width], (256 * steps + 8) * width)
    rows = st.packed(st.open_corpus(tokens, eos_id=0), width)
    for balance in False, True:
        found = located_lengths(
            rows, 1, steps, world_size=64, global_batch_size=256, balance=balance
        )
        squares = [[[(row**2).sum() for row in rank] for rank in step] for step in found]
        costs = width + np.array(squares) / EVEN_LENGTH
        even = costs.sum() / 64
        print(
            f"Rows of {width:,} on 64 ranks x 4, {balance=}: {costs.max(1).sum() / even:.3f} of an "
            f"even split meeting at each batch, {costs.sum(2).max(1).sum() / even:.3f} once a step"
        )


def padding(steps: int) -> None:
    corpus = st.open_corpus(lognormal_tokens(*CHATS, 256 * 700 * steps), eos_id=0)
    rows = st.documents(corpus, 4096, overflow="truncate")
    for balance in False, True:
        pipeline = st.Pipeline(rows, 8, global_batch_size=256, balance=balance, output="numpy")
        masks = [batch["segment_ids"] == 0 for batch in islice(pipeline, 32 * steps)]
        share = sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)
        print(f"Documents in 32 batches of 8, {balance=}: {share:.1%} padding")


def cpu_to_deal(rows: st.Rows, world_size: int) -> None:
    """Time all of it, one step at a time: the order, the lookup of lengths, and the dealing."""
    options = {"rank": 0, "world_size": world_size, "repeat": True, "output": "numpy"}
    job = st.Pipeline(rows, 1, global_batch_size=4096, balance=True, **options)._run.job(0)

    async def timed(session: object) -> list[float]:
        clocks = []
        for step in range(12):
            clocks.append(time.process_time())
            await dealt(job, session, step, 1)
        return np.diff(clocks)

    spent_ms = np.median(with_session(timed)) * 1e3
    print(
        f"A step of 4,096 of {type(rows).__name__} on {world_size} ranks: {spent_ms:.1f} ms of CPU"
    )


def traffic(s3: S3Server, folder: Path, view: object, width: int, **opening: object) -> None:
    """Count one rank of 8 through an epoch, once the rows are planned."""
    with FaultProxy(s3.endpoint) as proxy:
        options = s3.storage_options | {"endpoint_url": proxy.endpoint}
        rows = view(st.open_corpus(s3.upload(folder), storage_options=options, **opening), width)
        ways = [(False, 4), (True, 4), *[(True, 32)] * (view is st.documents)]
        for balance, batches in ways:
            options = {"rank": 0, "world_size": 8, "global_batch_size": 8 * batches}
            options |= {"balance": balance, "shuffle": st.Lanes(32), "output": "numpy"}
            pipeline = st.Pipeline(rows, 1, **options)
            before = proxy.counts()
            used = [2 * np.count_nonzero(batch["segment_ids"]) for batch in pipeline]
            fetched, requests = (
                proxy.counts()[key] - before[key] for key in ("body_bytes", "requests")
            )
            print(
                f"{folder.name}, {view.__name__} of {width:,}, {balance=}, {batches=}: "
                f"{fetched / sum(used):.2f} bytes per byte, {requests / len(used):.2f} reads a row"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=100_000_000, help="For the CPU time.")
    parser.add_argument("--bucket-tokens", type=int, default=8_000_000)
    args = parser.parse_args()
    for width in LENGTHS:
        times_over_even(width, args.steps)
    padding(args.steps)
    with tempfile.TemporaryDirectory() as scratch, S3Server() as s3:
        os.environ.update(s3.environment, XDG_CACHE_HOME=scratch)
        lognormal_tokens(*LENGTHS[8192], args.tokens).tofile(path := Path(scratch, "train.bin"))
        corpus = st.open_corpus(path, dtype="uint16", eos_id=0)
        for view in st.packed, st.documents:
            for world_size in 8, 1024:
                cpu_to_deal(view(corpus, 8192), world_size)
        for view, width in (st.documents, 4096), (st.packed, 8192), (st.packed, 32_768):
            tokens = lognormal_tokens(*LENGTHS.get(width, CHATS), args.bucket_tokens)
            raw, written = (Path(scratch, str(width), name) for name in ("raw", "checksummed"))
            raw.mkdir(parents=True)
            tokens.tofile(raw / "train.bin")
            st.write(written, np.split(tokens, np.flatnonzero(tokens == 0) + 1), dtype="uint16")
            traffic(s3, raw, view, width, dtype="uint16", eos_id=0)
            traffic(s3, written, view, width)


if __name__ == "__main__":
    main()
