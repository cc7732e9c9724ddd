"""Train with DDP, save, and go on with another number of processes.

python -m examples.ddp_checkpoint
torchrun --nproc-per-node 2 -m examples.ddp_checkpoint --checkpoint /tmp/run --steps 20
torchrun --nproc-per-node 3 -m examples.ddp_checkpoint --checkpoint /tmp/run --steps 40
"""

import argparse
import gc
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss
from examples.toy_data import VOCAB_SIZE, walk

GLOBAL_BATCH_SIZE = 24


def main(steps: int, checkpoint: Path | None) -> None:
    rows = st.windows(st.open_corpus(walk(100_000)), 32)
    pipeline = st.Pipeline(rows, GLOBAL_BATCH_SIZE // dist.get_world_size(), repeat=True)
    torch.manual_seed(0)
    model = DistributedDataParallel(TinyGPT(VOCAB_SIZE, 32, layers=1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def everything() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "data": pipeline}

    if checkpoint and (checkpoint / ".metadata").exists():
        dcp.load(saved := everything(), checkpoint_id=checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )

    for batch in islice(pipeline, max(0, steps - pipeline.step)):
        loss = next_token_loss(model(batch["inputs"]), batch["targets"], batch.get("loss_mask"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if pipeline.step % 10 == 0:
            dist.all_reduce(total := loss.detach())
            if pipeline.rank == 0:
                print(f"step {pipeline.step}  loss {total / pipeline.world_size:.3f}")

    if checkpoint:
        dcp.save(everything(), checkpoint_id=checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoint", type=Path)
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    main(**vars(parser.parse_args()))
    gc.collect()  # torch can hang at exit if the model outlives its Gloo group.
    dist.destroy_process_group()
