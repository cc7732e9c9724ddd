"""torchtitan's trainer on CPUs. As a job, two ranks train, then are killed, and one resumes."""

import os
import signal
from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.distributed.pipelining
from torch.nn import functional as F

import streamtok as st
from tests.integrations import setting

CONTEXT, STEPS, KILLED_AT = 16, 6, 4


def move_to_cpu():
    """Stand in for the GPU: its device calls and its attention kernel. All else is torchtitan's."""
    # It uses these from a newer torch.
    vars(torch.distributed).setdefault("set_timeout", lambda *_: None)
    for name in "analyze_pipeline_activation_liveness", "PipelineStageInfo":
        vars(torch.distributed.pipelining).setdefault(name, object)
    from torchtitan.tools import utils

    def nothing(*_):
        return None

    utils.device_type, utils.device_module = (
        "cpu",
        SimpleNamespace(
            **dict.fromkeys(["set_device", "synchronize", "empty_cache"], nothing),
            reset_peak_memory_stats=nothing,
            device_count=lambda: 1,
            current_device=lambda: 0,
            get_device_name=lambda _: "CPU",
            get_device_properties=lambda _: SimpleNamespace(total_memory=1),
            memory_stats=lambda _: defaultdict(int),
        ),
    )
    from torchtitan.models.common.attention.attention import FlexInnerAttention

    def attend(q, k, v, *, block_mask, scale, enable_gqa, **_):
        tokens, zero = torch.arange(q.shape[2]), torch.tensor(0)
        mask = block_mask.mask_mod(zero, zero, tokens[:, None], tokens)
        return F.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=enable_gqa
        ), None

    FlexInnerAttention.compiled_flex_attn = staticmethod(attend)
    from torchtitan.distributed import fsdp

    # Only a newer torch's FSDP takes these two arguments as torchtitan passes them.
    policy, shard = fsdp.MixedPrecisionPolicy, fsdp.fully_shard
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **others: policy(**others)

    def fully_shard(part, mesh, dp_mesh_dims=None, **others):
        for sharded in shard(part, **others) if isinstance(part, list) else [shard(part, **others)]:
            sharded.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale as it sums.

    fsdp.fully_shard = fully_shard


def train(folder, *, dies=False, recipe=None):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    from streamtok.integrations.torchtitan import PipelineLoader, PipelineValidator

    def packed(seq_len):
        return st.packed(st.open_corpus(folder.parent / "data"), seq_len, pad_id=0)

    config = llama3_debugmodel(CONTEXT, attn_backend="flex")
    config.model.layers, config.model.local_compile_regions = config.model.layers[:1], []
    config.dump_folder, config.hf_assets_path = str(folder), str(folder.parent / "tokenizer")
    config.debug.seed, config.activation_remat = 0, None
    config.checkpointer = CheckpointManager.Config(interval=3, last_save_model_only=False)
    training = config.training
    training.steps, training.mixed_precision_param = STEPS, "float32"
    training.num_tokens_per_microbatch_per_dp_rank = 2 * CONTEXT
    training.num_tokens_per_train_step = 4 * CONTEXT
    config.dataloader = PipelineLoader.Config(rows=packed, num_tokens_per_train_step=4 * CONTEXT)
    held_out = PipelineLoader.Config(rows=lambda seq_len: packed(seq_len)[:5])
    config.validator = PipelineValidator.Config(freq=STEPS, dataloader=held_out)
    if recipe:
        config.dataloader = PipelineLoader.Config(
            recipe=recipe, num_tokens_per_train_step=4 * CONTEXT
        )
        config.validator.dataloader = config.dataloader

    trainer, logged = config.build(), {"losses": [], "validations": []}

    def log(step, loss, *_, **__):
        logged["losses"].append(loss)
        if dies and step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)

    def noting(batch, convert=trainer.dataloader._microbatch):
        logged["rows"] += batch["inputs"].tolist()
        return convert(batch)

    trainer.dataloader._microbatch, logged["rows"] = noting, []
    trainer.metrics_processor.log = log
    trainer.metrics_processor.log_validation = lambda loss, step: logged["validations"].append(loss)
    trainer.train()
    assert trainer.dataloader.pipeline.step == STEPS + bool(recipe)  # It skips one.
    trainer.close()
    return logged


def microbatches(folder):
    """A whole validation, as a job with three pipeline-parallel microbatches would read it."""
    from streamtok.integrations.torchtitan import PipelineLoader, PipelineValidator

    def documents(seq_len):
        return st.documents(st.open_corpus(folder / "data"), seq_len, pad_id=0)[:7]

    sizes = {"dp_world_size": 1, "dp_rank": 0, "num_tokens_per_microbatch": 2 * CONTEXT}
    validator = PipelineValidator.Config(dataloader=PipelineLoader.Config(rows=documents)).build(
        parallelism=SimpleNamespace(num_pp_microbatches=3),
        parallelism_context=SimpleNamespace(pp_enabled=True),
        seq_len=CONTEXT,
        **dict.fromkeys(["tokenizer", "loss_fn", "metrics_processor"]),
        **sizes,
    )
    loader = validator.dl_config.build(max_context_length=CONTEXT, **sizes)
    return [
        torch.stack([microbatch.input, microbatch.labels, microbatch.positions])[
            :, ~microbatch.padding_mask
        ].T.tolist()
        for microbatch in loader
    ]


def refusals(folder):
    """What a loader says when its step is not torchtitan's."""
    from streamtok.integrations.torchtitan import PipelineLoader

    (folder / "eight.yaml").write_text((folder / "run.yaml").read_text() + "global_batch_size: 8")
    found = []
    for step_rows in 4, 8:
        config = PipelineLoader.Config(
            recipe=str(folder / "eight.yaml"), num_tokens_per_train_step=step_rows * CONTEXT
        )
        try:
            loader = config.build(
                dp_world_size=1,
                dp_rank=0,
                max_context_length=CONTEXT,
                num_tokens_per_microbatch=CONTEXT,
            )
            next(iter(loader))
            loader.state_dict()
        except (ValueError, st.UsageError) as error:
            found.append(str(error))
    return found


def main():
    torch.compiler.set_stance("force_eager")
    folder, world_size = setting.job_arguments()
    move_to_cpu()
    recipe = str(folder / "run.yaml")
    if world_size == 1:
        results = train(folder / "killed") | {"microbatches": microbatches(folder)}
        results["refusals"] = refusals(folder)
        setting.report(0, results | {"recipe": train(folder / "recipe", recipe=recipe)})
        setting.leave_group()
    else:
        results = train(folder / "whole") | {"recipe": train(folder / "recipe", recipe=recipe)}
        setting.report(int(os.environ["RANK"]), results)
        train(folder / "killed", dies=True)


if __name__ == "__main__":
    main()
