"""Tiny Trainer and Accelerate runs. As a job, two ranks train and save, and three resume."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch
import transformers
from accelerate import Accelerator

import streamtok as st
from streamtok.integrations.huggingface import Trainer, model_inputs, prepare_pipeline
from tests.integrations import setting


def new_model(kind="llama", *, attn_implementation=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": setting.VOCAB_SIZE, "bos_token_id": None, "eos_token_id": 1}
    options = {"intermediate_size": 16, "initializer_range": 0.3} | sizes | tokens | options
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attn_implementation
    )


def regression():
    config = new_model(num_labels=1, pad_token_id=0).config
    items = [{"input_ids": [2, 3 + n], "labels": np.float32(n / 5)} for n in range(5)]
    return transformers.AutoModelForSequenceClassification.from_config(config), st.records(items)


def like_flash(model):
    """Stands in for the GPU kernel. The rows are laid out for it all the same."""
    transformers.AttentionInterface.register(
        "like_flash", transformers.AttentionInterface()["sdpa"]
    )
    masks = transformers.AttentionMaskInterface
    masks.register("like_flash", masks()["sdpa"])
    model.config._attn_implementation = "like_flash"
    return model


class Recording(Trainer):
    """Notes the rows of each optimizer step."""

    def __init__(self, folder, pipeline, model=None, evaluation=None, callbacks=None, **arguments):
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
        defaults = {"learning_rate": 0.01, "save_strategy": "no", "num_train_epochs": 2}
        args = transformers.TrainingArguments(folder, **quiet | defaults | arguments)
        super().__init__(
            model or new_model(),
            args,
            train_dataset=pipeline,
            eval_dataset=evaluation,
            callbacks=callbacks,
        )
        self.remove_callback(transformers.PrinterCallback)
        self._steps = {}

    def training_step(self, model, inputs, *args):
        self._steps.setdefault(self.state.global_step, []).extend(
            setting.numbers(inputs["input_ids"])
        )
        return super().training_step(model, inputs, *args)

    @property
    def rows(self):
        return [sorted(rows) for rows in self._steps.values()]

    @property
    def losses(self):
        return [entry["loss"] for entry in self.state.log_history if "loss" in entry]


def evaluation_pipeline(batch_size):
    rows = st.packed(setting.ragged_corpus()[0], 12, pad_id=0)
    return st.Pipeline(rows, batch_size, shuffle=False, last_batch="pad")


def packed_losses(folder, batch_size):
    trainer = Recording(folder, evaluation_pipeline(batch_size))
    trainer.train()
    return trainer.losses


def with_accelerate(folder, batch_size, *, resume):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=5)
    model, pipeline = new_model(), st.Pipeline(setting.counting_rows(), batch_size)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    loader = accelerator.prepare(prepare_pipeline(pipeline, accelerator, model))
    if resume:
        accelerator.load_state(folder / "accelerate")
    rows, stepped = [], []
    for inputs in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**inputs).loss)
            optimizer.step()
            optimizer.zero_grad()
        rows.append(setting.numbers(inputs["input_ids"]))
        stepped += [pipeline.step] * accelerator.sync_gradients
        if len(rows) == 5 and not resume:
            accelerator.save_state(folder / "accelerate")
    return {"accelerate": rows, "stepped": stepped}


def evaluations(folder):
    """Thirteen rows leave filler in the middle of what the last step gathers."""
    pipeline = st.Pipeline(setting.counting_rows(13), 3)
    predicted = Recording(folder, None).predict(pipeline)
    assert len(predicted.predictions) == len(predicted.label_ids)
    results = {"predicted": (predicted.label_ids[:, 1] // setting.SEQ_LEN).tolist()}
    accelerator, model = Accelerator(cpu=True), new_model()
    # With this, each pair of processes stands for two tensor-parallel peers.
    if accelerator.num_processes == 2:
        model._tp_size, pipeline = 2, st.Pipeline(pipeline.rows, 3, world_size=1)
    results |= {"gathered": [], "objects": []}
    for inputs in prepare_pipeline(pipeline, accelerator, model, evaluation=True):
        numbers = inputs["input_ids"][:, 0] // setting.SEQ_LEN
        results["gathered"] += accelerator.gather_for_metrics({"n": numbers})["n"].tolist()
        results["objects"] += accelerator.gather_for_metrics(numbers.tolist())
    return results


def losses_of_peers(folder):
    """All processes get the same batches, as tensor-parallel and then as context-parallel peers."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    pipeline = st.Pipeline(evaluation_pipeline(4).rows, 4, rank=0, world_size=1)
    by_tensor, by_context = Recording(folder, None), Recording(folder, None)
    by_tensor.model._tp_size = size

    def keep_own_columns(model, inputs):
        """Stands in for the GPU's way, which also leaves a process only its part, in place."""
        labels = inputs["labels"]
        labels[:, torch.arange(labels.shape[1]) * size // labels.shape[1] != rank] = -100
        return nullcontext, inputs

    by_context.get_cp_size = lambda: size
    by_context._prepare_context_parallel_inputs = keep_own_columns
    losses = [by_tensor.evaluate(pipeline)["eval_loss"]]
    with mock.patch("streamtok.integrations.accelerator.ranks_of", return_value=(0, 1)):
        return [*losses, by_context.evaluate(pipeline)["eval_loss"]]


def check_sharded_gradients():
    """The model is tried out with a backward pass, which must not disturb FSDP's first step."""
    from torch.distributed.fsdp import fully_shard

    model, pipeline = new_model(), evaluation_pipeline(2)
    fully_shard(model.model.layers[0])
    fully_shard(model)
    inputs = model_inputs(pipeline.peek(), model)
    assert "cu_seq_lens_q" in inputs
    plain = new_model()
    model(**inputs).loss.backward()
    plain(**inputs).loss.backward()
    expected = plain.model.embed_tokens.weight.grad
    torch.distributed.all_reduce(expected)
    found = model.model.embed_tokens.weight.grad.full_tensor() * pipeline.world_size
    torch.testing.assert_close(found, expected)


def main():
    folder, world_size = setting.job_arguments()

    def run(batch_size, checkpoint=None, **arguments):
        sizes = {"per_device_train_batch_size": batch_size, "seed": 0}
        trainer = Recording(folder, setting.counting_rows(), **sizes, **arguments)
        trainer.train(checkpoint and str(folder / checkpoint))
        return trainer

    # Twelve rows to an optimizer step on either world size.
    if world_size == 2:
        whole = run(3, gradient_accumulation_steps=2, save_strategy="steps", save_steps=5)
        again = run(3, "checkpoint-5", gradient_accumulation_steps=2)
        results = {"again": again.rows, "once": run(4, num_train_epochs=1).rows}
    else:
        whole = run(4, "checkpoint-5")
        results = {"resized": run(2, "checkpoint-5").rows}
    results |= {"rows": whole.rows, "losses": whole.losses}
    uneven = Recording(
        folder,
        setting.counting_rows(25),
        per_device_train_batch_size=6 // world_size,
        gradient_accumulation_steps=3,
    )
    uneven.train()
    results["uneven"] = uneven.losses
    datasets = [[{"input_ids": [2, 3], "labels": label}] * 25 for label in (1, 0.5)]
    results["records"] = [
        Recording(folder, st.records(items)).train_dataset.last_batch for items in datasets
    ]
    model, records = regression()
    scored = Recording(folder, None, model).evaluate(st.Pipeline(records, 2, evaluation=True))
    results["regression"] = scored["eval_loss"]
    results["packed"] = packed_losses(folder, 12 // world_size)
    for shared in True, False:
        evaluator = Recording(folder, None, average_tokens_across_devices=shared)
        results[f"loss {shared}"] = evaluator.evaluate(evaluation_pipeline(4))["eval_loss"]
    results["peers"] = losses_of_peers(folder)
    results["refusals"] = []
    for options in {"rank": 0, "world_size": 1}, {"last_batch": "keep"}:
        try:
            Recording(folder, st.Pipeline(setting.counting_rows(), 4, **options)).train()
        except (ValueError, st.UsageError) as error:
            results["refusals"].append(str(error))
    results |= evaluations(folder)
    check_sharded_gradients()
    results |= with_accelerate(folder, 4, resume=world_size == 3)
    setting.report(torch.distributed.get_rank(), results)


if __name__ == "__main__":
    main()
    setting.leave_group()
