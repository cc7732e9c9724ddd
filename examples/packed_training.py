"""Train a small GPT on packed documents, then evaluate it on every held-out token once.

python -m examples.packed_training
"""

import tempfile
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss

VOCAB_SIZE, SEQ_LEN = 32, 64
PAD_ID, EOS_ID = 0, 1


def random_walks(count: int) -> Iterator[np.ndarray]:
    """Yield documents of very different lengths, in which two tokens can follow each one."""
    generator = np.random.default_rng(0)
    for length in generator.lognormal(2.8, 0.8, count).astype(int):
        yield 2 + generator.integers(1, 3, length).cumsum() % (VOCAB_SIZE - 2)


def loss_of(model: TinyGPT, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    mask = st.attention_mask(batch["segment_ids"])
    logits = model(batch["inputs"], batch["position_ids"], mask)
    return next_token_loss(logits, batch["targets"], batch["loss_mask"])


def main() -> None:
    torch.manual_seed(0)
    model = TinyGPT(VOCAB_SIZE, SEQ_LEN, width=32, layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    with tempfile.TemporaryDirectory() as folder:
        st.write(folder, random_walks(2000), dtype="uint16", eos_id=EOS_ID)
        corpus = st.open_corpus(folder, cache_dir=f"{folder}/.cache")
        rows = st.packed(corpus, SEQ_LEN, pad_id=PAD_ID)
        print(f"{corpus.num_documents} documents in {len(rows)} rows, {rows.padding:.1%} padding.")

        for step, batch in enumerate(islice(st.Pipeline(rows[:-20], 8, repeat=True), 31)):
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 10 == 0:
                print(f"step {step:2}  loss {loss.item():.2f}")

        total, count = 0.0, 0
        with torch.no_grad():
            for batch in st.Pipeline(rows[-20:], 8, evaluation=True):
                targets = int(batch["loss_mask"].sum())
                total, count = total + loss_of(model, batch).item() * targets, count + targets
        print(f"Held-out loss {total / count:.2f} over {count} targets.")


if __name__ == "__main__":
    main()
