"""Tokens a second that `SFTTrainer` trains on, with TRL's own data preparation and with streamtok.

Every way trains the same fresh model on the same chats, whose lengths are log-normal (mu 6, sigma
0.9, cut at 4,000), with a loss on every token as is TRL's default. A packed step holds up to 16,384
tokens and a padded one 16 chats. What is counted is the targets that the loss covers, so padding is
not. The clock runs over whole steps, after a few to warm up. Nothing is downloaded.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl

import streamtok as st
from streamtok.integrations.trl import SFTTrainer


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int = 49_152


SHAPES = {
    "1B": Shape(2048, 8192, 16, 32, 8),
    "135M": Shape(576, 1536, 30, 9, 3),  # SmolLM2's.
    "tiny": Shape(32, 32, 1, 2, 1, vocab_size=64),  # With chats and rows a 32nd as long.
}
WAYS = "TRL, packed", "TRL, padded", "streamtok, packed", "streamtok, documents"
ROW_TOKENS, PACKED_ROWS, PADDED_ROWS, WARM_STEPS = 4096, 4, 16, 4
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
ON_GPU = torch.cuda.is_available()


def new_tokenizer(vocab_size: int) -> Any:
    words = ["<pad>", "<end>", "user", "assistant", *(f"w{n}" for n in range(4, vocab_size))]
    numbers = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def new_chats(count: int, row_tokens: int) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)

    def turn(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(f"w{n}" for n in random.integers(4, 64, length))}

    lengths = random.lognormal(6, 0.9, count).clip(20, 4000) * row_tokens / ROW_TOKENS
    return [
        {"messages": [turn("user", length // 4 + 1), turn("assistant", length - length // 4)]}
        for length in lengths.astype(int).clip(1, row_tokens - 8)
    ]


class Meter(transformers.TrainerCallback):
    """Counts the targets of the steps after the warm-up, and times them."""

    def __init__(self, trainer: Any) -> None:
        self.counts: list[torch.Tensor] = []
        self.times: list[float] = []
        self._training_step, trainer.training_step = trainer.training_step, self._counted_step
        trainer.add_callback(self)

    def _counted_step(self, model: Any, inputs: Any, *others: Any) -> Any:
        targets = inputs.get("shift_labels", inputs["labels"][:, 1:])
        self.counts.append((targets != -100).sum())
        return self._training_step(model, inputs, *others)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (WARM_STEPS, args.max_steps):
            if ON_GPU:
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def new_trainer(way: str, size: str, steps: int, folder: Path) -> Any:
    row_tokens = ROW_TOKENS // (32 if size == "tiny" else 1)
    tokenizer = new_tokenizer(SHAPES[size].vocab_size)
    # More than the steps use, so that no way meets the end of an epoch.
    chats = new_chats(64 * (WARM_STEPS + steps), row_tokens)
    is_packed = way.endswith("packed")
    batch_size = PACKED_ROWS if is_packed else PADDED_ROWS
    options: dict[str, Any] = {"per_device_train_batch_size": batch_size}
    if way.startswith("TRL"):
        kind, data = trl.SFTTrainer, datasets.Dataset.from_list(chats)
        options |= {"packing": is_packed, "max_length": row_tokens}
    else:
        st.tokenize(chats, folder / "chats", tokenizer=tokenizer, train_on="all", overwrite=True)
        corpus = st.open_corpus(folder / "chats", cache_dir=folder / "cache")
        rows = (st.packed if is_packed else st.documents)(corpus, row_tokens, pad_id=0)
        kind, data = SFTTrainer, st.Pipeline(rows, batch_size)

    config = transformers.LlamaConfig(
        **SHAPES[size]._asdict(), max_position_embeddings=8192, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    arguments = trl.SFTConfig(
        str(folder / "run"),
        max_steps=WARM_STEPS + steps,
        bf16=ON_GPU,
        activation_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    trainer = kind(model, arguments, train_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def measure(way: str, size: str, steps: int) -> tuple[float, str]:
    """Return the tokens a second, and a line about the run."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(way, size, steps, Path(folder))
        meter = Meter(trainer)
        try:
            loss = trainer.train().training_loss
        except torch.OutOfMemoryError:
            return float("nan"), "out of memory"
    tokens = sum(int(count) for count in meter.counts[WARM_STEPS:])
    peak = f", peak {torch.cuda.max_memory_allocated() / 2**30:.0f} GiB" if ON_GPU else ""
    began, ended = meter.times
    return tokens / (ended - began), f"{tokens / steps:,.0f} a step, loss {loss:.3f}{peak}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args(arguments)
    if unknown := set(options.sizes) - set(SHAPES):
        parser.error(f"no size {unknown.pop()}")

    datasets.disable_progress_bars()
    libraries = [f"{module.__name__} {module.__version__}" for module in (torch, transformers, trl)]
    print(torch.cuda.get_device_name() if ON_GPU else "CPU", *libraries, sep=", ")
    for size in options.sizes or (["1B", "135M"] if ON_GPU else ["tiny"]):
        speeds = {}
        for way in WAYS:
            speeds[way], details = measure(way, size, options.steps)
            ratio = speeds[way] / speeds[WAYS[0]]
            print(f"{size:5} {way:21} {speeds[way]:9,.0f} tokens/s {ratio:5.2f}x  {details}")


if __name__ == "__main__":
    main()
