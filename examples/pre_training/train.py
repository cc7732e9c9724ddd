"""Train on a recipe, alone or under torchrun: train.py RECIPE [CHECKPOINT TO START FROM]."""

import sys
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it keeps the group alive, which can abort at exit.
from torch.nn.functional import cross_entropy

import streamtok as st


def summed(value):
    """Add up a number or a tensor over the ranks."""
    total = torch.as_tensor(value)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total


def mean_loss(model, batches):
    """Return this rank's part of the mean loss over all ranks' targets."""
    total = count = 0
    for batch in batches:
        scored = batch["loss_mask"]  # False in padding, and in muted documents.
        logits = model(batch["inputs"])
        total += cross_entropy(logits[scored], batch["targets"][scored], reduction="sum")
        count += scored.sum()
    return total / summed(count)


def train(recipe, start_from=None):
    pipeline = st.Pipeline.from_recipe(recipe, batch_size=1)
    validation = st.Pipeline.from_recipe(recipe, batch_size=8, evaluation=True)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.Linear(32, 256))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    checkpoint = Path(recipe).with_suffix(".pt")
    parts = {"model": model, "optimizer": optimizer, "data": pipeline}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    elif start_from:
        model.load_state_dict(torch.load(start_from)["model"])

    def save():
        if pipeline.rank == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, "saving.pt")
            Path("saving.pt").replace(checkpoint)  # A kill never leaves half a checkpoint.

    for batches in pipeline.steps():
        mean_loss(model, batches).backward()
        for parameter in model.parameters():  # DDP or FSDP would do this for you.
            summed(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        rows = [row for batch in batches for row in batch["inputs"].numpy()]
        checksum = summed(sum(map(zlib.crc32, rows))).item()
        if pipeline.rank == 0:
            print(f"step {pipeline.step - 1}: rows {checksum:x}", flush=True)
        if pipeline.step % 10 == 0:
            save()
    save()

    with torch.no_grad():
        loss = summed(mean_loss(model, validation))
    if pipeline.rank == 0:
        print(f"validation loss {loss:.3f}")


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    train(*sys.argv[1:])
    if dist.is_initialized():
        dist.destroy_process_group()
