"""One of four processes. It tries each case in turn, and prints what happened."""

import gc
import json
import os
import sys
from itertools import islice

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import streamtok as st
from streamtok.pipeline import peers
from tests.support.counting import counting_rows, pipeline, take

RANK, OUTCOMES = int(os.environ.get("RANK", 0)), {}
HALVES = {"rank": RANK // 2, "world_size": 2}


def join(name):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/{name}", rank=RANK, world_size=4)


def case(name, run):
    """Each case has rows of its own. Ranks take turns, so that the outcome is always the same."""
    rows = counting_rows(200 + len(OUTCOMES))
    for turn in range(4):
        if turn == RANK:
            try:
                run(rows)
                OUTCOMES[name] = None
            except st.UsageError as error:
                OUTCOMES[name] = str(error)
        dist.barrier()


def train(rows, batch_size=2, *, before=lambda _: None, **options):
    loader = pipeline(rows, batch_size, **options)
    before(loader)
    take(loader, 2)


def load_on_rank_0(loader):
    if RANK == 0:
        saved = pipeline(loader.rows, 8, rank=0, world_size=1)
        saved.seek(5)
        loader.load_state_dict(saved.state_dict())


def retry(rows):
    loader = pipeline(rows, 2, seed=RANK)
    try:
        take(loader, 1)
    except st.UsageError:
        take(loader, 1)


def extras_on_rank_0(rows):
    if RANK == 0:
        train(rows, seed=5, rank=0, world_size=1)
        pipeline(rows, 1, seed=6).peek()
    train(rows)


def uneven_loops(rows):
    loader = pipeline(rows, 2)
    for _ in range(RANK + 1):
        take(loader, 1)


def in_mid_run(rows, move):
    loader = pipeline(rows, 2)
    take(loader, 2)
    move(loader)
    take(loader, 2)


def in_one_loop(rows, moves):
    """`moves` says, by the batches that have been delivered, which step this rank then seeks."""
    loader = pipeline(rows, 2, repeat=True)
    for count, _ in enumerate(islice(loader, 30), 1):
        if count in moves:
            loader.seek(moves[count])


def loaded_in_one_loop(rows):
    loader = pipeline(rows, 2, repeat=True)
    for count, _ in enumerate(islice(loader, 30), 1):
        if count == 9:
            load_on_rank_0(loader)


def sought_past_a_skip(rows):
    loader = pipeline(rows, 2, repeat=True)
    loader.skip(range(10, 50))
    for count, _ in enumerate(islice(loader, 30), 1):
        if count == 9 + RANK:
            loader.seek(4)


def skipping(rows, skips, at_first=()):
    """`skips` says, by the batches that have been delivered, which steps this rank then skips."""
    loader = pipeline(rows, 2, repeat=True)
    loader.skip(at_first)
    for count, _ in enumerate(islice(loader, 30), 1):
        loader.skip(skips.get(count, ()))


def rolled_back(rows):
    loader = pipeline(rows, 2, repeat=True)
    for count, _ in enumerate(islice(loader, 40), 1):
        if count == 20:
            loader.skip(range(3, 6))
            loader.seek(1)
        if count == 24:
            loader.skip([9])


def in_any_order(rows):
    loaders = [pipeline(rows, 2), pipeline(rows[:50], 2)]
    for loader in loaders[:: 1 if RANK % 2 else -1]:
        take(loader, 1)


def one_looks_first(rows):
    loader = pipeline(rows, 2)
    take(loader, int(RANK == 0))
    for step in 0, 7:
        loader.seek(step)
        take(loader, 2)


def restarted(rows):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
    if RANK == 0:
        train(rows)
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    train(rows, before=lambda loader: loader.seek(7))
    del os.environ["TORCHELASTIC_RESTART_COUNT"]


def main():
    join("data")
    peers.LOOK_EVERY_S = 0
    case("rows: moved", lambda rows: in_one_loop(rows, {} if RANK else {9: 4}))
    case("rows: moved by a load", loaded_in_one_loop)
    case("ok: sought a little later", lambda rows: in_one_loop(rows, {9 + RANK: 90}))
    case("ok: sought past a long skip", sought_past_a_skip)
    case("rows: skipped", lambda rows: skipping(rows, {} if RANK else {9: range(9, 500)}))
    case("rows: skipped once more", lambda rows: skipping(rows, {} if RANK else {9: [12]}, [5]))
    case("ok: skipped a little earlier", lambda rows: skipping(rows, {9 - RANK: [9]}))
    case("ok: skipped a little later", lambda rows: skipping(rows, {9 + RANK: range(13, 500)}))
    case("ok: skipped again and again", lambda rows: skipping(rows, {2: range(2, 90), 3: [99]}))
    case("ok: skipped and rolled back", rolled_back)
    case("ok: gone back alike", lambda rows: in_one_loop(rows, {20: 4, 25: 2}))
    case("ok: one went back to the start", lambda rows: in_one_loop(rows, {} if RANK else {1: 0}))
    case("ok: a later pipeline", lambda rows: [in_one_loop(rows, moves) for moves in ({9: 4}, {})])
    case("seed", lambda rows: train(rows, seed=1337 + RANK))
    case("position", lambda rows: train(rows, before=load_on_rank_0))
    case("batch_size", lambda rows: train(rows, 2 + RANK % 2))
    case("skips", lambda rows: train(rows, before=lambda loader: loader.skip([9] if RANK else [])))
    case("seed, retried", retry)
    case("seed, by data rank", lambda rows: train(rows, seed=RANK // 2, **HALVES))
    case("position, sought", lambda rows: in_mid_run(rows, lambda loader: loader.seek(RANK)))
    case("position, loaded later", lambda rows: in_mid_run(rows, load_on_rank_0))
    case("global_batch_size", lambda rows: train(rows, global_batch_size=8 + 8 * (RANK % 2)))
    case("balance", lambda rows: train(rows, balance=RANK > 0))
    case("rows: num_tokens", lambda _: train(counting_rows(900 + RANK)))
    case(
        "rows: weights", lambda rows: train(st.mix({"a": rows, "b": rows}, {"a": 1 + RANK, "b": 1}))
    )
    case("ok: alike", train)
    case("ok: no order to seed", lambda rows: train(rows, seed=RANK, evaluation=True))
    case("ok: peers", lambda rows: train(rows, **HALVES))
    case("ok: two runs side by side", lambda rows: train(rows, seed=RANK % 2, **HALVES))
    case("ok: a sweep", lambda rows: train(rows, seed=RANK, rank=0, world_size=1))
    case("ok: pipelines begun in any order", in_any_order)
    case("ok: moved alike", lambda rows: in_mid_run(rows, lambda loader: loader.seek(9)))
    case("ok: one looked first", one_looks_first)
    case("ok: two pipelines", lambda rows: (train(rows), train(rows, seed=1)))
    case("ok: extras on rank 0", extras_on_rank_0)
    case("ok: uneven loops", uneven_loops)
    case("ok: restarted", restarted)

    meshes = [
        init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("dp_replicate", "dp_shard", "tp")),
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_cp", "ep")),
    ]
    dist.new_group(group_desc="EXPERT_TENSOR_PARALLEL_GROUP")
    case("ok: hybrid sharding and other groups", train)
    meshes = [init_device_mesh("cpu", (2, 2), mesh_dim_names=("inter", "intra"))]
    gc.collect()
    case("'intra', which may be for anything", train)
    meshes = [init_device_mesh("cpu", (1, 4))]
    case("mesh_dim_names, of which there are none", train)
    early = pipeline(counting_rows(99), 2)
    meshes = [init_device_mesh("cpu", (4,), mesh_dim_names=("cp",))]
    case("'cp'", train)
    case("'cp', made after the pipeline", lambda _: take(early, 1))
    meshes = [init_device_mesh("cpu", (2, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))]
    gc.collect()
    case("'tensor_parallel'", train)
    case("ok: data_ranks", lambda rows: train(rows, **st.data_ranks(meshes[0], "data_parallel")))
    meshes = [init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))]
    gc.collect()
    case("'model'", train)
    meshes.clear()
    gc.collect()
    dist.destroy_process_group()

    join("megatron")
    dist.new_group(group_desc="PIPELINE_MODEL_PARALLEL_GROUP")
    case("'PIPELINE_MODEL_PARALLEL_GROUP'", train)
    dist.destroy_process_group()
    print(json.dumps(OUTCOMES))


if __name__ == "__main__":
    main()
