"""Does the order of rows change what a model learns? One epoch of topic-sorted text, per shuffle.

The text is Python source: a fixed sample of the files of the standard library and the installed
packages, sorted by path, so each package is one long topic. Whole files are held out. Tokens are
ASCII bytes, and the model is an MLP over embeddings of the last few bytes, hashed as n-grams: it is
cheap, yet has room to remember the names that a file repeats, which is what a poor order rewards.

Rows are short, so the default shuffle uses its largest blocks, and most lie within one file. That
is its hardest case. A seed fixes the first weights and the order, and losses are paired by seed.
"""

import argparse
import hashlib
import json
import math
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import streamtok as st
from streamtok.order.orders import default_block_rows

SHUFFLES: dict[str, Any] = {"exact": "exact", "default": True, "shards": "shards", "False": False}
BATCH_SIZE, SEQ_LEN, NUM_SHARDS = 256, 32, 16
VOCAB_SIZE, WIDTH, BUCKETS, NGRAMS = 128, 48, 1 << 14, (1, 2, 4, 6)
LEARNING_RATE, WARM_UP_STEPS = 0.01, 50
HELD_OUT_FILES, HELD_OUT_ROWS, EVALUATIONS = 0.1, 8192, 10


class NgramModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(0.1 * torch.randn(BUCKETS, WIDTH))
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, VOCAB_SIZE)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the mean loss in nats per byte."""
        ngram, features = torch.zeros_like(inputs), []
        for back in range(max(NGRAMS)):
            earlier = functional.pad(inputs + 1, (back, 0))[:, :SEQ_LEN]
            ngram = (ngram * 1_000_003 + earlier + back) & 0x7FFFFFFF
            if back + 1 in NGRAMS:
                buckets = (ngram * 2_654_435_761 >> 17) & (BUCKETS - 1)
                features.append(self.table.index_select(0, buckets.flatten()))
        state = sum(features[1:], features[0])
        logits = self.output(state + self.hidden(state).relu())
        return functional.cross_entropy(logits, targets.flatten())


def python_source(train_tokens: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the training bytes, the held-out bytes and how many packages they come from."""
    library, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    files = {
        path.relative_to(root).parts: path
        for root in (library, packages)
        for path in root.rglob("*.py")
        if "site-packages" not in path.relative_to(root).parts
    }
    # A hash of the name picks the sample, so installing a package changes little of it.
    names = iter(sorted(files, key=lambda name: hashlib.sha256("/".join(name).encode()).digest()))
    samples = []
    for wanted in (train_tokens, int(train_tokens * HELD_OUT_FILES)):
        texts = {}
        while wanted > 0:
            if (name := next(names, None)) is None:
                raise SystemExit("There is too little source here. Install the dev extra.")
            texts[name] = files[name].read_bytes()[:wanted]
            wanted -= len(texts[name])
        samples.append(dict(sorted(texts.items())))
    train, held_out = (
        np.frombuffer(b"".join(texts.values()), np.uint8).clip(max=VOCAB_SIZE - 1)
        for texts in samples
    )
    return train, held_out, len({name[0] for name in samples[0] if len(name) > 1})


def train(rows: st.Rows, held_out: torch.Tensor, shuffle: Any, seed: int) -> list[float]:
    """Return the held-out loss after each tenth of one epoch."""
    torch.manual_seed(seed)
    model = NgramModel()
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    losses = []
    with st.Pipeline(rows, BATCH_SIZE, shuffle=shuffle, seed=seed) as pipeline:
        steps = len(pipeline)
        evaluated = {steps * (number + 1) // EVALUATIONS for number in range(EVALUATIONS)}
        for step, batch in enumerate(pipeline, 1):
            # Cosine decay to a tenth, as is usual in pretraining.
            decay = 0.55 + 0.45 * math.cos(math.pi * step / steps)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / WARM_UP_STEPS, decay)
            optimizer.zero_grad()
            model(batch["inputs"], batch["targets"]).backward()
            optimizer.step()
            if step in evaluated:
                with torch.no_grad():
                    parts = held_out.split(BATCH_SIZE)
                    losses.append(statistics.mean(model(p[:, :-1], p[:, 1:]).item() for p in parts))
    return losses


def mean_and_error(values: list[float]) -> dict[str, float]:
    error = statistics.stdev(values) / math.sqrt(len(values))
    return {"mean": statistics.mean(values), "standard_error": error}


def summarise(curves: dict[str, list[list[float]]]) -> dict[str, Any]:
    """Give each shuffle's final loss, and by how much it is above the exact order's."""
    summary = {}
    for name, by_seed in curves.items():
        excess = np.array(by_seed) - np.array(curves["exact"])
        summary[name] = {
            "final": mean_and_error([curve[-1] for curve in by_seed]),
            "final_above_exact": mean_and_error(excess[:, -1].tolist()),
            "throughout_above_exact": mean_and_error(excess.mean(axis=1).tolist()),
        }
    return summary


def table(summary: dict[str, Any]) -> str:
    lines = [
        "| Shuffle | Held-out loss | Above exact, at the end | Above exact, over the epoch |",
        "|---|---|---|---|",
    ]
    for name, figures in summary.items():
        cells = [f"{f['mean']:.4f} ± {f['standard_error']:.4f}" for f in figures.values()]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="at least 2")
    parser.add_argument(
        "--lanes",
        nargs=2,
        type=int,
        action="append",
        default=[],
        metavar=("COUNT", "BLOCK_ROWS"),
        help="also train under these settings of the default shuffle",
    )
    parser.add_argument("--rounds", type=int, default=16, help="rounds of blocks in the epoch")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/shuffle.json"))
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("a standard error needs at least 2 seeds")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Rare n-grams leave tiny moments, which are slow to update.

    lanes, block_rows = st.Lanes().count, default_block_rows(SEQ_LEN)
    text, held_out_text, packages = python_source(args.rounds * lanes * block_rows * SEQ_LEN + 1)
    starts = np.linspace(0, len(held_out_text) - SEQ_LEN - 1, HELD_OUT_ROWS).astype(int)
    held_out = torch.from_numpy(held_out_text[starts[:, None] + np.arange(SEQ_LEN + 1)]).long()
    study = {
        "text": "Python source of the standard library and installed packages, sorted by path",
        "unit": "nats per byte",
        "tokens": len(text),
        "packages": packages,
        "shards": NUM_SHARDS,
        "batch_size": BATCH_SIZE,
        "seq_len": SEQ_LEN,
        "lanes": lanes,
        "block_rows": block_rows,
        "rounds": args.rounds,
        "parameters": sum(weights.numel() for weights in NgramModel().parameters()),
    }
    shuffles = SHUFFLES | {f"Lanes({n}, {size})": st.Lanes(n, size) for n, size in args.lanes}
    curves: dict[str, list[list[float]]] = {name: [] for name in shuffles}
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as folder:
        for number, shard in enumerate(np.array_split(text.astype(np.uint16), NUM_SHARDS)):
            shard.tofile(Path(folder, f"train_{number}.bin"))
        rows = st.windows(st.open_corpus(folder, dtype="uint16"), SEQ_LEN)
        for seed in range(args.seeds):
            for name, shuffle in shuffles.items():
                curves[name].append(train(rows, held_out, shuffle, seed))
                progress = f"{curves[name][-1][-1]:.4f}, {time.process_time():.0f} CPU s so far"
                print(f"seed {seed}, {name}: {progress}", flush=True)
            if seed > 0:
                result = study | {"seeds": seed + 1, "summary": summarise(curves), "curves": curves}
                args.output.parent.mkdir(parents=True, exist_ok=True)
                args.output.write_text(json.dumps(result, indent=1) + "\n")
    print(table(summarise(curves)))


if __name__ == "__main__":
    main()
