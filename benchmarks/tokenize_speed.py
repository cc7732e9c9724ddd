"""`st.tokenize` beside the tokenizers library and datatrove, and its memory at 10x the input.

Give it a JSON Lines file of real text, with the field `text`. gigatoken caches words, so text that
repeats would flatter it. The job does the whole file, as JSON Lines and as Parquet: it reads,
parses, builds its engines, and writes, checksums and syncs its shards. The library and datatrove
are too slow for that, and do every n-th document. The library is given texts that are already in
memory, in pieces so that no long one leaves a core idle, and its ids are thrown away. Imports and
`AutoTokenizer`'s loading are outside every timing.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer

import streamtok as st

BATCH_DOCUMENTS, PIECE_CHARS = 1000, 16_000
GPT2 = "openai-community/gpt2"
LEAST_GAIN, LEAST_SPEED, MOST_GROWTH = 20, 0.85, 1.2

# Linux hands a parent's peak memory down to its child, so a small process has to do the asking.
PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def every(source: Path, step: int, path: Path) -> Path:
    with source.open("rb") as lines, path.open("wb") as file:
        file.writelines(itertools.islice(lines, 0, None, step))
    return path


def as_parquet(source: Path, path: Path) -> Path:
    schema = pa.schema({"text": pa.string()})
    with source.open("rb") as lines, pq.ParquetWriter(path, schema) as table:
        while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
            table.write_table(pa.table({"text": texts}))
    return path


def speed_alone(tokenizer, sample: Path) -> float:
    whole = [json.loads(line)["text"] for line in sample.read_bytes().splitlines()]
    texts = [
        each[at : at + PIECE_CHARS] for each in whole for at in range(0, len(each), PIECE_CHARS)
    ]
    started, num_tokens = time.perf_counter(), 0
    for at in range(0, len(texts), BATCH_DOCUMENTS):
        batch = tokenizer.backend_tokenizer.encode_batch_fast(texts[at : at + BATCH_DOCUMENTS])
        num_tokens += sum(map(len, batch))
    return num_tokens / (time.perf_counter() - started)


def speed_of_job(tokenizer, source: Path, out: Path) -> float:
    started = time.perf_counter()
    report = st.tokenize(source, out, tokenizer=tokenizer)
    return report.corpora[0]["num_tokens"] / (time.perf_counter() - started)


def speed_of_datatrove(tokenizer, sample: Path, out: Path) -> float:
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = JsonlReader(str(sample.parent), glob_pattern=sample.name)
    writer = DocumentTokenizer(
        str(out), tokenizer.name_or_path, eos_token=tokenizer.eos_token, shuffle_documents=False
    )
    writer.tokenizer.encode("loaded")
    started = time.perf_counter()
    writer.run(reader.run())
    seconds = time.perf_counter() - started
    return sum(path.stat().st_size for path in out.glob("*.ds")) / writer.token_size / seconds


def peak_mib(source: Path, out: Path) -> float:
    command = [sys.executable, "-m", "streamtok.cli", "tokenize", str(source), "-o", str(out)]
    command += ["--tokenizer", GPT2, "--overwrite"]
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK_OF_CHILD, *command]))
    return peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def show(label: str, speed: float, alone: float) -> float:
    print(f"  {label:24} {speed / 1e6:6.2f} M tokens/s {speed / alone:6.2f}x", flush=True)
    return speed / alone


def compare_gpt2(text: Path, sample: Path, folder: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    print(GPT2)
    table = as_parquet(text, folder / "text.parquet")
    alone = speed_alone(tokenizer, sample)
    show("tokenizers", alone, alone)
    show("datatrove", speed_of_datatrove(tokenizer, sample, folder / "datatrove"), alone)
    gains = [
        show(f"streamtok, {label}", speed_of_job(tokenizer, source, folder / label), alone)
        for label, source in [("JSON Lines", text), ("Parquet", table)]
    ]
    return min(gains) >= LEAST_GAIN


def compare_other(name: str, sample: Path, folder: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(name)
    print(f"{name}, both on the sample")
    alone = speed_alone(tokenizer, sample)
    show("tokenizers", alone, alone)
    return show("streamtok", speed_of_job(tokenizer, sample, folder / name), alone) >= LEAST_SPEED


def compare_memory(text: Path, folder: Path) -> bool:
    tenth = every(text, 10, folder / "tenth.jsonl")
    small, large = (peak_mib(source, folder / "memory") for source in (tenth, text))
    print(f"peak memory: {small:.0f} MiB for a tenth of the text, {large:.0f} MiB for all")
    return large <= MOST_GROWTH * small


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="JSON Lines: about 1 GB")
    parser.add_argument("--every", type=int, default=50, help="the sample's step, in documents")
    parser.add_argument("--only", nargs="+", default=["gpt2", "google-t5/t5-small", "memory"])
    arguments = parser.parse_args()
    text, missed = arguments.text, []
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as name:
        folder = Path(name)
        sample = every(text, arguments.every, folder / "sample.jsonl")
        sizes = (f"{path.stat().st_size / 1e6:,.0f} MB" for path in (text, sample))
        print(f"{os.cpu_count()} cores, {next(sizes)} of JSON Lines, a sample of {next(sizes)}")
        for which in arguments.only:
            if which == "gpt2":
                is_met = compare_gpt2(text, sample, folder)
            elif which == "memory":
                is_met = compare_memory(text, folder)
            else:
                is_met = compare_other(which, sample, folder)
            missed += [] if is_met else [which]
    if missed:
        sys.exit(
            f"Missed for {', '.join(missed)}. The aims: {LEAST_GAIN}x for GPT-2, {LEAST_SPEED:.0%} "
            f"for others, and at most {MOST_GROWTH}x the memory."
        )


if __name__ == "__main__":
    main()
