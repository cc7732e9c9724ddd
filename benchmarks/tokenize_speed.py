"""`streamtok tokenize` beside the tokenizer's own batch speed, and its memory at 10x the input.

The tokenizer alone is given texts that are already in memory, and its ids are thrown away. The
job reads and parses JSON Lines, and writes, checksums and syncs its shards. Both exclude start-up.
The text is the Python standard library's source, repeated as needed.
Memory rises until the job's buffers are full, at about 30 million characters: use no fewer.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import tokenizers

from streamtok.tokenizing import job
from streamtok.tokenizing.sources import find_inputs
from streamtok.tokenizing.tokenizers import Tokenizer, load_tokenizer
from streamtok.writer import DEFAULT_SHARD_TOKENS
from streamtok.writer.folders import open_folder

DOCUMENT_CHARS = 4000
BATCH_DOCUMENTS = 1000
LEAST_SPEED, MOST_GROWTH = 0.8, 1.2

# Linux hands a parent's peak memory down to its child, so a small process has to do the asking.
PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def sample_texts(num_chars: int) -> list[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text("utf-8") for path in paths)
    texts = [text[at : at + DOCUMENT_CHARS] for at in range(0, len(text), DOCUMENT_CHARS)]
    return list(itertools.islice(itertools.cycle(texts), num_chars // DOCUMENT_CHARS))


def save(path: Path, texts: list[str], copies: int) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for text in texts * copies:
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)
    return path


def time_alone(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> tuple[float, int]:
    started, num_tokens = time.perf_counter(), 0
    for at in range(0, len(texts), BATCH_DOCUMENTS):
        batch = texts[at : at + BATCH_DOCUMENTS]
        num_tokens += sum(map(len, tokenizer.encode_batch_fast(batch, add_special_tokens=False)))
    return time.perf_counter() - started, num_tokens


def time_job(tokenizer: Tokenizer, source: Path) -> tuple[float, int]:
    settings = job.Settings(
        dtype="uint16" if tokenizer.vocab_size <= 1 << 16 else "uint32",
        shard_tokens=DEFAULT_SHARD_TOKENS,
        eos_id=0,
        bos_id=None,
        field="text",
        per_line=False,
        name="train",
        val_name="val",
        val_fraction=0.0,
    )
    started = time.perf_counter()
    inputs, out = find_inputs([str(source)], None, None), open_folder(source.parent / "out", None)
    (written,) = job.tokenize(inputs, out, tokenizer, settings, overwrite=True)
    return time.perf_counter() - started, written.num_tokens


def peak_mib(tokenizer: str, source: Path) -> float:
    command = [sys.executable, "-m", "streamtok.cli", "tokenize", str(source), "--eos-id", "0"]
    command += ["-o", str(source.parent / "out"), "--tokenizer", tokenizer, "--overwrite"]
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK_OF_CHILD, *command]))
    return peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name on the Hub")
    parser.add_argument("--chars", type=int, default=30_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = sample_texts(arguments.chars)
    alone = tokenizers.Tokenizer.from_pretrained(arguments.tokenizer)
    alone.no_truncation()
    alone.no_padding()
    ours = load_tokenizer(arguments.tokenizer)

    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as folder:
        source = save(Path(folder, "text.jsonl"), texts, 1)
        rounds = []
        for _ in range(arguments.rounds):
            alone_s, num_tokens = time_alone(alone, texts)
            job_s, num_written = time_job(ours, source)
            assert num_tokens <= num_written <= num_tokens + len(texts)
            rounds.append((num_tokens / alone_s, num_tokens / job_s, alone_s / job_s))
        alone_speed, job_speed, ratio = map(statistics.median, zip(*rounds, strict=True))
        print(f"{arguments.tokenizer}, {os.cpu_count()} cores, {num_tokens:,} tokens")
        print(f"tokenizer alone     {alone_speed / 1e6:6.2f} M tokens/s")
        print(f"streamtok tokenize  {job_speed / 1e6:6.2f} M tokens/s, {ratio:.0%} of that")
        missed = ratio < LEAST_SPEED

        for label, name in [("JSON Lines", "text.jsonl"), ("one text file", "text.txt")]:
            small, large = (
                peak_mib(arguments.tokenizer, save(Path(folder, name), texts, copies))
                for copies in (1, 10)
            )
            print(f"peak memory, {label:13} {small:4.0f} MiB, {large:4.0f} MiB at 10x the input")
            missed |= large > MOST_GROWTH * small
    if missed:
        sys.exit(f"Missed: {LEAST_SPEED:.0%} of the speed, in {MOST_GROWTH}x the memory at most.")


if __name__ == "__main__":
    main()
