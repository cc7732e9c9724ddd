"""Classify sequences of different lengths, from any dataset with `__len__` and `__getitem__`.

python -m examples.indexed_dataset
"""

import numpy as np
import torch
from torch.nn import functional as F

import streamtok as st


class LowOrHigh(torch.utils.data.Dataset):
    """Tokens below 40 have the label 0, and tokens from 24 up the label 1."""

    def __len__(self) -> int:
        return 500

    def __getitem__(self, index: int) -> dict:
        random, label = np.random.default_rng(index), index % 2
        return {"input_ids": 24 * label + random.integers(0, 40, 5 + index % 20), "label": label}


def main() -> None:
    rows = st.records(LowOrHigh(), collate=st.pad_collate(pad_id=0, multiple_of=8), workers=2)
    table = torch.nn.Embedding(64, 2)
    optimizer = torch.optim.AdamW(table.parameters(), lr=0.2)

    def logits_of(batch: dict) -> torch.Tensor:
        return (table(batch["input_ids"]) * batch["attention_mask"][..., None]).sum(1)

    for batch in st.Pipeline(rows[:400], batch_size=16):
        F.cross_entropy(logits_of(batch), batch["label"]).backward()
        optimizer.step()
        optimizer.zero_grad()

    right = seen = 0
    for batch in st.Pipeline(rows[400:], batch_size=16, evaluation=True):
        is_real = batch["loss_mask"]
        right += (logits_of(batch).argmax(1) == batch["label"])[is_real].sum().item()
        seen += is_real.sum().item()
    print(f"{right} of {seen} held-out items are classified rightly.")


if __name__ == "__main__":
    main()
