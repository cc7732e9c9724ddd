"""Train for two epochs on a file of tokens, and validate after each.

python -m examples.plain_loop
"""

import tempfile
from pathlib import Path

import torch

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss
from examples.toy_data import VOCAB_SIZE, walk


def main(folder: Path) -> None:
    walk(12_000).tofile(folder / "tokens.bin")
    corpus = st.open_corpus(folder / "tokens.bin", dtype="uint16")
    train = st.Pipeline(st.windows(corpus[:-1_000], 32), batch_size=16)
    validation = st.Pipeline(st.windows(corpus[-1_000:], 32), batch_size=8, evaluation=True)

    model = TinyGPT(VOCAB_SIZE, 32, layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epoch in range(train.epoch, 2):  # After load_state_dict, only the epochs that are left.
        for batch in train:
            logits = model(batch["inputs"])
            next_token_loss(logits, batch["targets"], batch.get("loss_mask")).backward()
            optimizer.step()
            optimizer.zero_grad()
        total = count = 0
        with torch.no_grad():
            for batch in validation:
                counted = batch["loss_mask"]  # False in the rows that fill up the last batch.
                loss = next_token_loss(model(batch["inputs"]), batch["targets"], counted)
                total, count = total + loss * counted.sum(), count + counted.sum()
        print(f"epoch {epoch}  validation loss {total / count:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
