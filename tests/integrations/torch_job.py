"""One rank of a DDP job. Two ranks train and save, three resume, and four form meshes."""

import os
from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss
from tests.integrations import setting

GLOBAL_BATCH = 12


def new_model():
    torch.manual_seed(0)
    return TinyGPT(setting.VOCAB_SIZE, setting.SEQ_LEN, width=16, layers=1)


def train(model, optimizer, pipeline, stop_step):
    rows, losses = [], []
    while pipeline.step < stop_step:
        for batch in islice(pipeline, stop_step - pipeline.step):
            loss = next_token_loss(model(batch["inputs"]), batch["targets"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rows.append(setting.numbers(batch["inputs"]))
            losses.append(loss.item())
    return {"rows": rows, "losses": losses}


def train_or_resume(folder, pipeline):
    model = DistributedDataParallel(new_model())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def everything():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "data": pipeline}

    if dist.get_world_size() == 2:
        results = train(model, optimizer, pipeline, 5)
        dcp.save(everything(), checkpoint_id=folder / "checkpoint")
        return results
    dcp.load(saved := everything(), checkpoint_id=folder / "checkpoint")
    states = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
    set_state_dict(model, optimizer, **states)
    return train(model, optimizer, pipeline, 14)


def meshes():
    flat = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    deep = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("dp_replicate", "pp", "dp_shard"))
    inner = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "dp"))
    pipeline = st.Pipeline(setting.counting_rows(), 6, **st.data_ranks(flat, "dp"))
    results = {
        "rows": [setting.numbers(batch["inputs"]) for batch in pipeline],
        "named": st.data_ranks(flat, "dp"),
        "sliced": st.data_ranks(flat["dp"]),
        "group": st.data_ranks(flat.get_group("dp")),
        "inner": st.data_ranks(inner, "dp"),
        "two": st.data_ranks(deep, "dp_shard", "dp_replicate"),
        "refusals": [],
    }
    shared = (flat, "tp"), (flat, "dp", "tp"), (flat["tp"],), (flat.get_group("tp"),)
    for arguments in (flat,), (flat, "data"), (dist.new_group([3]),), *shared:
        try:
            st.data_ranks(*arguments)
        except (ValueError, TypeError) as error:
            results["refusals"].append(str(error))
    return results


def main():
    folder, world_size = setting.job_arguments()
    # As under torch.multiprocessing.spawn, nothing tells the rank until the group exists.
    rank, _ = int(os.environ.pop("RANK")), os.environ.pop("WORLD_SIZE")
    early, sought, peeked = (
        st.Pipeline(setting.counting_rows(), GLOBAL_BATCH // world_size) for _ in range(3)
    )
    next(begun := iter(peeked))
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    if world_size == 4:  # Beside tensor parallelism, pipelines with no ranks are refused.
        setting.report(rank, meshes())
        return
    results = train_or_resume(folder, early)
    try:
        next(begun)
    except st.UsageError as error:
        results["begun"] = str(error)
    sought.seek(3)
    setting.report(rank, results | {"sought": [setting.numbers(next(iter(sought))["inputs"])]})


if __name__ == "__main__":
    main()
    setting.leave_group()
