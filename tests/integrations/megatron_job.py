"""Megatron's process groups and iterators. Two ranks are data-parallel, then tensor-parallel."""

from argparse import Namespace
from types import SimpleNamespace

import torch
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator

from streamtok.integrations.megatron import iterators
from tests.integrations import setting

TOKENIZER = SimpleNamespace(eod=1, eos=1, pad=2, unique_identifiers={})


def arguments(folder, **changes):
    masks = ["eod_mask_loss", "reset_position_ids", "reset_attention_mask"]
    given = dict.fromkeys([*masks, "create_attention_mask_in_dataloader"], False) | {
        "dataloader_type": "external",
        "data_path": ["3", str(folder / "web"), "1", str(folder / "code")],
        "split": "8,1,1",
        "seq_length": setting.SEQ_LEN,
        "micro_batch_size": 2,
        "global_batch_size": 8,
        "seed": 1234,
        "consumed_train_samples": 0,
        "consumed_valid_samples": 0,
    }
    return Namespace(**given | changes)


def first_tokens(batches, count):
    iterator = RerunDataIterator(batches)  # What Megatron wraps an external loader in.
    return [next(iterator)["tokens"][:, 0].tolist() for _ in range(count)]


def main():
    folder, _ = setting.job_arguments()
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    train, valid, _ = iterators(arguments(folder), TOKENIZER)
    results = {"train": first_tokens(train, 30), "valid": first_tokens(valid, 6)}

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    consumed = {"consumed_train_samples": 28, "consumed_valid_samples": 8}
    train, valid, _ = iterators(arguments(folder, micro_batch_size=4, **consumed), TOKENIZER)
    results |= {"train again": first_tokens(train, 23), "valid again": first_tokens(valid, 4)}
    setting.report(torch.distributed.get_rank(), results)


if __name__ == "__main__":
    main()
    setting.leave_group()
