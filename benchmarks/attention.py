"""What a longer packed row costs: a small Llama's step on the CPU, on the same chats either way.

The step is `model_inputs`, forward and backward. The chats fill eight rows, and so also one row
that is eight times as long. The ways take turns, and each figure is a median.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import streamtok as st
from streamtok.integrations.huggingface import model_inputs

ROWS, VOCAB_SIZE, EOS_ID = 8, 4096, 1


def chats_that_fill(width: int) -> st.Corpus:
    """Lengths are log-normal, about a median of 400 in rows of 1,024, and cut at a row's end."""
    random, documents = np.random.default_rng(0), []
    for _ in range(ROWS):
        room = width
        while room:
            length = min(room, 1 + int(random.lognormal(6, 0.9) * width / 1024))
            documents.append([*random.integers(2, VOCAB_SIZE, length), EOS_ID])
            room -= length
    return st.open_corpus(np.concatenate(documents).astype(np.uint16), eos_id=EOS_ID)


def step(model: torch.nn.Module, batch: Any, has_edges: bool) -> tuple[float, float]:
    """Return the seconds that a step took, and its loss."""
    model.zero_grad()
    began = time.perf_counter()
    inputs = model_inputs(batch, model, keep_rows=None if has_edges else True)
    if not has_edges:
        inputs.pop("cu_seq_lens_q", None)
    loss = model(**inputs).loss
    loss.backward()
    return time.perf_counter() - began, loss.item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, help="of the short rows")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    context = 2 * ROWS * options.width
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=VOCAB_SIZE, num_hidden_layers=2, max_position_embeddings=context, **sizes
        )
    )
    corpus = chats_that_fill(options.width)
    short, long = (
        st.Pipeline(st.packed(corpus, options.width * ROWS // count, pad_id=0), count).peek()
        for count in (ROWS, 1)
    )
    for name, has_edges in ("by document", True), ("with a mask", False):
        rounds = [
            [step(model, batch, has_edges) for batch in (short, long)]
            for _ in range(1 + options.rounds)
        ]
        short_s, long_s = (
            statistics.median(seconds for seconds, _ in steps)
            for steps in zip(*rounds[1:], strict=True)
        )
        (_, short_loss), (_, long_loss) = rounds[-1]
        print(
            f"{name}: {ROWS} x {options.width:,} in {short_s:.2f} s, loss {short_loss:.5f}; "
            f"1 x {ROWS * options.width:,} in {long_s:.2f} s, loss {long_loss:.5f}; "
            f"{long_s / short_s:.2f}x the time"
        )


if __name__ == "__main__":
    main()
