"""Megatron's own `pretrain` on CPUs, with a tiny GPT. It reports the rows of each job given."""

import json
import multiprocessing
import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace

import torch
from megatron.core.enums import ModelType
from megatron.core.tensor_parallel import random
from megatron.training import argument_utils, arguments, global_vars, initialize, training

import streamtok as st
from streamtok.integrations.megatron import datasets_provider, iterators
from tests.integrations import setting

FLAGS = """
--num-layers 1 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 4 --seq-length 4
--lr 0.01 --lr-decay-iters 20 --micro-batch-size 1 --global-batch-size 4 --log-interval 1
--eval-iters 1 --eval-interval 2 --save-interval 100 --override-opt-param-scheduler
--tokenizer-type NullTokenizer --vocab-size 6000 --dataloader-type external
--transformer-impl local --distributed-backend gloo --use-cpu-initialization --disable-jit-fuser
--no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-persist-layer-norm
--no-gradient-accumulation-fusion --no-rope-fusion --attention-dropout 0 --hidden-dropout 0
"""


class OnCpu(torch.overrides.TorchFunctionMode):
    """Makes on the CPU what is asked for on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return (
                "cpu" if isinstance(value, str | torch.device) and "cuda" in str(value) else value
            )

        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        kwargs = {name: moved(value) for name, value in (kwargs or {}).items()}
        return function(*map(moved, args), **kwargs)


def move_to_cpu():
    """Stand in for the GPU's device calls, and leave out what compiles and warms its kernels."""

    def nothing(*_, **__):
        return None

    stream = SimpleNamespace(wait_stream=nothing, synchronize=nothing)
    vars(torch.cuda).update(
        dict.fromkeys(["set_device", "synchronize", "manual_seed", "set_rng_state"], nothing),
        current_device=lambda: "cpu",
        device_count=lambda: 1,
        current_stream=lambda *_: stream,
        get_rng_state=lambda *_: torch.get_rng_state(),
        memory_stats=lambda *_, **__: defaultdict(int),
        is_current_stream_capturing=lambda: False,
    )
    random._set_cuda_rng_state = nothing
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    initialize._compile_dependencies = nothing
    training.set_jit_fusion_options = training.warmup_training_kernels = nothing
    training.initialize_megatron = partial(initialize.initialize_megatron, allow_no_cuda=True)


def run(flags, store_path, first_sample=None):
    def provider(_):
        return iterators(global_vars.get_args(), first_sample=first_sample)

    provider.is_distributed = True
    seen = {"train": [], "valid": [], "refusal": None}

    def forward_step(batches, model):
        batch = next(batches)
        seen["train" if model.training else "valid"] += batch["tokens"].tolist()
        losses = model(
            batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"]
        )

        def loss_of(losses):
            total, count = (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum().int()
            return total, count, {"lm loss": torch.stack([total.detach(), count])}

        return losses, loss_of

    sys.argv = ["pretrain", *FLAGS.split(), *flags.split()]
    with OnCpu():
        args = arguments.parse_and_validate_args()
        config = argument_utils.pretrain_cfg_container_from_args(
            args,
            argument_utils.gpt_config_from_args(args),
            data_cfg=argument_utils.gpt_data_config_from_args(args),
        )
        global_vars.set_run_config(config)
        try:
            training.pretrain(
                config,
                datasets_provider if first_sample is None else provider,
                ModelType.encoder_or_decoder,
                forward_step,
                store=torch.distributed.FileStore(store_path, args.world_size),
            )
        except (st.CheckpointError, st.UsageError) as error:
            seen["refusal"] = str(error)
    return seen


def main():
    torch.compiler.set_stance("force_eager")
    folder, world_size = setting.job_arguments()
    move_to_cpu()
    results = {}
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        # A process can call pretrain once. A fork spares importing Megatron again.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            store_path = str(folder / f"{name}-{world_size}.store")
            results[name] = process.submit(run, store_path=store_path, **job).result()
    setting.report(int(os.environ["RANK"]), results)


if __name__ == "__main__":
    main()
