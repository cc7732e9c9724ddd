"""From a file of conversations to the first packed batch: streamtok beside TRL's own preparation.

The conversations have one to three exchanges, whose messages are successive paragraphs of the real
text in a JSON Lines file, or else of Python's language reference, over and over. Both sides train
on the assistant alone, pack into rows of the same length, and start with empty caches. Imports, the
tokenizer and the model are loaded beforehand.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import transformers
from trl import SFTConfig, SFTTrainer

import streamtok as st

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN, BATCH_SIZE = 2048, 8
LEAST_GAIN, MOST_EXTRA_PADDING = 6, 0.01


def texts_in(path: Path) -> Iterator[str]:
    with path.open("rb") as lines:
        yield from (json.loads(line)["text"] for line in lines)


def paragraphs(text: Path | None) -> Iterator[str]:
    for whole in texts_in(text) if text else cycle(topics.values()):
        each = map(str.strip, whole.split("\n\n"))
        yield from (paragraph for paragraph in each if 80 <= len(paragraph) <= 600)


def save_chats(text: Path | None, count: int, path: Path) -> None:
    said, generator = paragraphs(text), random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            roles = ["user", "assistant"] * generator.randint(1, 3)
            messages = [{"role": role, "content": next(said)} for role in roles]
            file.write(json.dumps({"messages": messages}) + "\n")


def with_streamtok(chats: Path, tokenizer, folder: Path) -> tuple[float, int, float]:
    started = time.perf_counter()
    st.tokenize(chats, folder / "tokens", tokenizer=tokenizer)
    corpus = st.open_corpus(folder / "tokens", cache_dir=folder / "cache")
    rows = st.packed(corpus, SEQ_LEN, pad_id=tokenizer.pad_token_id, overflow="truncate")
    with st.Pipeline(rows, BATCH_SIZE) as pipeline:
        next(iter(pipeline))
        seconds = time.perf_counter() - started
    return seconds, len(corpus), rows.padding


def with_trl(chats: Path, tokenizer, folder: Path) -> tuple[float, int, float]:
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config)
    settings = SFTConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        assistant_only_loss=True,
        packing=True,
        max_length=SEQ_LEN,
        per_device_train_batch_size=BATCH_SIZE,
    )
    started = time.perf_counter()
    dataset = datasets.Dataset.from_json(str(chats), cache_dir=str(folder / "datasets"))
    trainer = SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer)
    next(iter(trainer.get_train_dataloader()))
    seconds = time.perf_counter() - started
    rows = trainer.train_dataset
    num_tokens = sum(map(sum, rows["seq_lengths"]))
    return seconds, num_tokens, 1 - num_tokens / (len(rows) * SEQ_LEN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="JSON Lines with the field `text`")
    parser.add_argument("--conversations", type=int, default=100_000)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    results = []
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as name:
        save_chats(arguments.text, arguments.conversations, chats := Path(name, "chats.jsonl"))
        for label, prepare in [("streamtok", with_streamtok), ("TRL", with_trl)]:
            seconds, num_tokens, padding = prepare(chats, tokenizer, Path(name))
            print(f"{label:10} {seconds:5.1f} s, {num_tokens:,} tokens, {padding:.2%} padding")
            results.append((seconds, padding))
    (ours_s, our_padding), (theirs_s, their_padding) = results
    print(f"{arguments.conversations:,} conversations: {theirs_s / ours_s:.1f}x sooner")
    if theirs_s < LEAST_GAIN * ours_s or our_padding > their_padding + MOST_EXTRA_PADDING:
        sys.exit(f"Missed: {LEAST_GAIN}x, with at most one point more padding.")


if __name__ == "__main__":
    main()
