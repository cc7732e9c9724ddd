"""Train in optimizer steps of 16 rows, with the same losses on any number of ranks.

    python -m examples.gradient_accumulation
    torchrun --nproc-per-node 2 -m examples.gradient_accumulation

A mean of the batches' means would weigh the targets of short documents more. So each batch's
summed loss is divided by the targets of the whole step, on all ranks.
"""

import gc
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it keeps the group alive, which can abort at exit.
from torch.nn import functional as F

import streamtok as st
from examples.tiny_gpt import TinyGPT
from examples.toy_data import EOS_ID, PAD_ID, VOCAB_SIZE, documents


def summed_over_ranks(value: torch.Tensor) -> torch.Tensor:
    if dist.is_initialized():
        dist.all_reduce(value)
    return value


def train(pipeline: st.Pipeline) -> list[float]:
    torch.manual_seed(0)
    model = TinyGPT(VOCAB_SIZE, 40, layers=1)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    losses = []
    for batches in pipeline.steps():
        num_targets = summed_over_ranks(sum(batch["loss_mask"].sum() for batch in batches))
        step_loss = torch.zeros(())
        for batch in batches:
            counted = batch["loss_mask"]
            logits, targets = model(batch["inputs"])[counted], batch["targets"][counted]
            loss = F.cross_entropy(logits, targets, reduction="sum") / num_targets
            (loss * pipeline.world_size).backward()  # DDP takes the mean over ranks.
            step_loss += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(summed_over_ranks(step_loss).item())
    return losses


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    corpus = st.open_corpus(np.concatenate(documents(160)), eos_id=EOS_ID)
    rows = st.documents(corpus, 40, pad_id=PAD_ID)
    pipeline = st.Pipeline(rows, batch_size=4, global_batch_size=16, balance=True)
    losses = train(pipeline)
    if pipeline.rank == 0:
        print("losses:", *(f"{loss:.4f}" for loss in losses))
    if dist.is_initialized():
        gc.collect()  # torch can hang at exit if the model outlives its Gloo group.
        dist.destroy_process_group()
