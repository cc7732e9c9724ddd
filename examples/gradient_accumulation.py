"""Accumulate gradients over batches that hold unequal numbers of targets.

    python -m examples.gradient_accumulation

A mean of the batches' means would weigh the targets of short documents more. Dividing by the count
over the whole step makes 4 batches of 4 rows train exactly as 1 batch of 16 does. Under DDP, add
the counts of all ranks with `all_reduce` and divide by the world size, since DDP takes a mean.
"""

from itertools import islice

import numpy as np
import torch
from torch.nn import functional as F

import streamtok as st
from examples.tiny_gpt import TinyGPT
from examples.toy_data import EOS_ID, PAD_ID, VOCAB_SIZE, documents


def train(rows: st.Rows, batch_size: int, accumulated: int) -> None:
    torch.manual_seed(0)
    model = TinyGPT(VOCAB_SIZE, 40, layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    batches = iter(st.Pipeline(rows, batch_size))
    losses = []
    while step_batches := list(islice(batches, accumulated)):
        num_targets = sum(batch["loss_mask"].sum() for batch in step_batches)
        losses.append(0.0)
        for batch in step_batches:
            counted = batch["loss_mask"]
            logits, targets = model(batch["inputs"])[counted], batch["targets"][counted]
            loss = F.cross_entropy(logits, targets, reduction="sum") / num_targets
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        # Save pipeline.state_dict() here, between optimizer steps.
    print(f"{accumulated} x {batch_size:2} rows:  loss {losses[0]:.3f}, then loss {losses[-1]:.3f}")


if __name__ == "__main__":
    corpus = st.open_corpus(np.concatenate(documents(480)), eos_id=EOS_ID)
    rows = st.documents(corpus, 40, pad_id=PAD_ID)
    train(rows, batch_size=4, accumulated=4)
    train(rows, batch_size=16, accumulated=1)
