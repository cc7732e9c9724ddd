"""Train a tiny GPT on Python's standard library, stop half-way and resume: from disk, then from S3.

Run it from the project's root with `python -m examples.demo`. It leaves nothing behind.
"""

import argparse
import os
import sys
import sysconfig
import tempfile
import zlib
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss
from tests.support.s3_server import ENVIRONMENT, S3Server

SEQ_LEN = 64
BATCH_SIZE = 16
VOCAB_SIZE = 256
SHARD_TOKENS = 1 << 20

console = Console(markup=False, highlight=False, soft_wrap=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="steps in each of the two runs")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=device, help="a torch device; a GPU if there is one")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, to leave a half to resume")
    torch.set_num_threads(1)  # The model is too small to gain from more.

    with tempfile.TemporaryDirectory(prefix="streamtok-demo-") as scratch:
        shards, checkpoint = Path(scratch, "shards"), Path(scratch, "checkpoint.pt")
        write_shards(shards)
        corpus = st.open_corpus(shards, dtype="uint8")
        console.print(
            f"Python's standard library: {corpus.num_tokens:,} tokens, one for each byte, "
            f"in {len(corpus.shards)} shards."
        )

        console.print("\nFrom disk", style="bold")
        from_disk = stop_and_resume(corpus, checkpoint, args.steps, args.device)

        # Keep the user's own AWS account and proxy out of it.
        os.environ.pop("AWS_PROFILE", None)
        os.environ.update(ENVIRONMENT, no_proxy="127.0.0.1")
        with S3Server() as s3:
            url = s3.upload(shards)
            console.print(f"\nFrom {url}, served by {s3.kind} at {s3.endpoint}", style="bold")
            remote = st.open_corpus(url, dtype="uint8", storage_options=s3.storage_options)
            from_s3 = stop_and_resume(remote, checkpoint, args.steps, args.device)

        with make_pipeline(corpus, "cpu") as pipeline:
            unbroken = [checksum(batch) for batch in islice(pipeline, args.steps)]

    if not from_disk == from_s3 == unbroken:
        sys.exit("The runs saw different batches. That is a bug in streamtok: please report it.")
    console.print(
        f"\nBoth runs saw the same {args.steps:,} batches as one that never stopped.", style="green"
    )


def write_shards(folder: Path) -> None:
    """Cut the library's source into files of raw bytes, which is all that a shard has to be."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    skipped = ("test", "site-packages", "encodings", "pydoc_data")
    text = b"".join(path.read_bytes() for path in modules if path.parent.name not in skipped)
    folder.mkdir()
    for index, start in enumerate(range(0, len(text), SHARD_TOKENS)):
        (folder / f"train_{index:03}.bin").write_bytes(text[start : start + SHARD_TOKENS])


def make_pipeline(corpus: st.Corpus, device: str) -> st.Pipeline:
    return st.Pipeline(st.windows(corpus, SEQ_LEN), BATCH_SIZE, repeat=True, device=device)


def stop_and_resume(corpus: st.Corpus, checkpoint: Path, steps: int, device: str) -> list[int]:
    """Train in two halves that share only the checkpoint. Return a checksum of each batch."""
    checkpoint.unlink(missing_ok=True)
    return [
        *train(corpus, checkpoint, stop=steps // 2, steps=steps, device=device),
        *train(corpus, checkpoint, stop=steps, steps=steps, device=device),
    ]


def train(corpus: st.Corpus, checkpoint: Path, *, stop: int, steps: int, device: str) -> list[int]:
    """Go on from the checkpoint, if there is one, until step `stop` of `steps`, and save."""
    torch.manual_seed(0)
    model = TinyGPT(VOCAB_SIZE, SEQ_LEN).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    pipeline = make_pipeline(corpus, device)
    parts = {"model": model, "optimizer": optimizer, "data": pipeline}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
        console.print(f"  Resumed from the checkpoint at step {pipeline.step:,}.")

    checksums, losses = [], []
    with pipeline, progress_bar() as progress:
        bar = progress.add_task("", total=steps, completed=pipeline.step)
        for batch in pipeline:
            loss = next_token_loss(model(batch["inputs"]), batch["targets"], batch.get("loss_mask"))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            checksums.append(checksum(batch))
            losses.append(loss.item())
            recent_loss = fmean(losses[-20:])
            progress.update(bar, completed=pipeline.step, description=f"loss {recent_loss:.2f}")
            if pipeline.step == stop:
                break
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    console.print(f"  Saved at step {stop:,}. Loss went from {losses[0]:.2f} to {recent_loss:.2f}.")
    return checksums


def checksum(batch: dict[str, torch.Tensor]) -> int:
    return zlib.crc32(torch.cat([batch["inputs"], batch["targets"]]).cpu().numpy())


def progress_bar() -> Progress:
    label = TextColumn("  {task.description}")
    return Progress(label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=console)


if __name__ == "__main__":
    main()
