"""Masked windows and packed rows beside plain loops, and the speed and padding of planning.

Documents have log-normal lengths (mu 6, sigma 1.1). Each contender makes one shuffled epoch of the
same five torch tensors from warm local files, with its start-up inside the clock. The packing
plan is made before the clock starts, for the loop too, and is timed by itself.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

import streamtok as st
from benchmarks.data import VOCAB_SIZE, warm
from streamtok.packing import Packer, split

BATCH_SIZE, SEQ_LEN = 32, 2048
EOS_ID, PAD_ID = VOCAB_SIZE - 1, 0
DTYPES = {
    "inputs": np.int64,
    "targets": np.int64,
    "loss_mask": np.bool_,
    "segment_ids": np.int32,
    "position_ids": np.int64,
}
Batch = dict[str, torch.Tensor]
Plan = list[list[tuple[int, int]]]


def document_lengths(count: int) -> np.ndarray:
    return np.maximum(np.random.default_rng(0).lognormal(6, 1.1, count).astype(np.int64), 2)


def write_documents(path: Path, lengths: np.ndarray) -> None:
    generator = np.random.default_rng(1)
    with open(path, "wb") as file:
        for start in range(0, len(lengths), 10_000):
            ends = np.cumsum(lengths[start : start + 10_000])
            tokens = generator.integers(EOS_ID, size=ends[-1], dtype=np.uint16)
            tokens[ends - 1] = EOS_ID
            tokens.tofile(file)


def batches_of(rows: np.ndarray) -> list[list[int]]:
    return rows[: len(rows) - len(rows) % BATCH_SIZE].reshape(-1, BATCH_SIZE).tolist()


def masked_loop(path: Path, rows: np.ndarray) -> Iterator[Batch]:
    """Slices a memmap that stays open, then computes the masks for the whole batch at once."""
    tokens = np.asarray(np.memmap(path, np.uint16, "r"))
    columns = np.arange(SEQ_LEN)
    for chosen in batches_of(rows):
        window = np.stack([tokens[row * SEQ_LEN : (row + 1) * SEQ_LEN + 1] for row in chosen])
        is_eos = window[:, :-1] == EOS_ID
        opens = np.ones_like(is_eos)
        opens[:, 1:] = is_eos[:, :-1]
        batch = {
            "inputs": window[:, :-1].astype(np.int64),
            "targets": window[:, 1:].astype(np.int64),
            "loss_mask": ~is_eos,
            "segment_ids": np.cumsum(opens, axis=1, dtype=np.int32),
            "position_ids": columns - np.maximum.accumulate(opens * columns, axis=1),
        }
        yield {key: torch.from_numpy(array) for key, array in batch.items()}


def packed_loop(path: Path, plan: Plan, rows: np.ndarray) -> Iterator[Batch]:
    """Copies each planned piece from a memmap that stays open into its place in the batch."""
    tokens = np.asarray(np.memmap(path, np.uint16, "r"))
    columns = np.arange(SEQ_LEN)
    for chosen in batches_of(rows):
        batch = {key: np.zeros((BATCH_SIZE, SEQ_LEN), dtype) for key, dtype in DTYPES.items()}
        for number, row in enumerate(chosen):
            column = 0
            for segment, (start, size) in enumerate(plan[row], 1):
                place = number, slice(column, column + size)
                batch["inputs"][place] = tokens[start : start + size]
                batch["targets"][place] = tokens[start + 1 : start + size + 1]
                batch["loss_mask"][place] = True
                batch["segment_ids"][place] = segment
                batch["position_ids"][place] = columns[:size]
                column += size
        yield {key: torch.from_numpy(array) for key, array in batch.items()}


def plan_in_memory(lengths: np.ndarray) -> Plan:
    pieces = np.concatenate([*split(np.cumsum(lengths) - lengths, lengths - 1, SEQ_LEN)], axis=1)
    starts, sizes, openers = Packer(SEQ_LEN).add(*pieces, is_last=True)
    pairs = list(zip(starts.tolist(), sizes.tolist(), strict=True))
    return [pairs[a:b] for a, b in zip(openers, [*openers[1:], len(pairs)], strict=True)]


def tokens_per_s(batches: Iterable[Batch], num_rows: int) -> float:
    started, count = time.perf_counter(), 0
    for batch in batches:
        assert batch["position_ids"].shape == (BATCH_SIZE, SEQ_LEN)
        count += 1
    assert count == num_rows // BATCH_SIZE
    return count * BATCH_SIZE * SEQ_LEN / (time.perf_counter() - started)


def compare(
    name: str, rows: st.Rows, loop: Callable[[np.ndarray], Iterator[Batch]], rounds: int
) -> None:
    in_order = zip(st.Pipeline(rows, BATCH_SIZE, shuffle=False), loop(np.arange(320)), strict=False)
    for ours, plain in in_order:
        assert all(ours[k].dtype == plain[k].dtype and ours[k].equal(plain[k]) for k in DTYPES)
    speeds = []
    for seed in range(rounds):
        shuffled = np.random.default_rng(seed).permutation(len(rows))
        contenders = loop(shuffled), st.Pipeline(rows, BATCH_SIZE, seed=seed)
        speeds.append([tokens_per_s(batches, len(rows)) for batches in contenders])
    plain_speed, speed = np.median(speeds, axis=0)
    ratios = [ours / plain for plain, ours in speeds]
    print(
        f"{name:15} {speed / 1e6:5.0f} M tokens/s, the loop {plain_speed / 1e6:4.0f}: "
        f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    lengths = document_lengths(arguments.documents)
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as folder:
        path = Path(folder, "train.bin")
        write_documents(path, lengths)
        corpus = st.open_corpus(path, dtype="uint16", eos_id=EOS_ID, cache_dir=f"{folder}/cache")

        started = time.perf_counter()
        assert np.array_equal(corpus.document_lengths(), lengths)
        speed = corpus.num_tokens / (time.perf_counter() - started)
        print(f"{'boundary scan':15} {speed / 1e6:5.0f} M tokens/s")
        started = time.process_time()
        packed = st.packed(corpus, SEQ_LEN, pad_id=PAD_ID)
        speed = len(lengths) / (time.process_time() - started)
        print(f"{'planning':15} {speed:,.0f} documents per CPU second")
        print(f"{'padding':15} {packed.padding:.2%}")

        plan = plan_in_memory(lengths)
        warm(Path(folder))
        masked = st.windows(corpus, SEQ_LEN, document_masks=True)
        compare("masked windows", masked, lambda rows: masked_loop(path, rows), arguments.rounds)
        st.write(f"{folder}/indexed", corpus, dtype="uint16")
        warm(Path(folder))
        masked = st.windows(st.open_corpus(f"{folder}/indexed"), SEQ_LEN, document_masks=True)
        compare("the same, index", masked, lambda rows: masked_loop(path, rows), arguments.rounds)
        compare("packed rows", packed, lambda rows: packed_loop(path, plan, rows), arguments.rounds)


if __name__ == "__main__":
    main()
