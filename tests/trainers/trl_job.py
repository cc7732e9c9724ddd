"""TRL's trainers on its own datasets and on pipelines. As a job, two ranks share five pairs."""

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl

import streamtok as st
from streamtok.integrations.trl import DPOTrainer, SFTTrainer
from tests.trainers import setting
from tests.trainers.huggingface_job import new_model

OURS, THEIRS = (
    {"sft": SFTTrainer, "dpo": DPOTrainer},
    {"sft": trl.SFTTrainer, "dpo": trl.DPOTrainer},
)


def new_tokenizer(prefix="w"):
    words = ["<pad>", "<end>", *(f"{prefix}{number}" for number in range(2, setting.VOCAB_SIZE))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>"
    )


def examples(kind, count=10):
    random = np.random.default_rng(0)

    def text():
        numbers = random.integers(2, setting.VOCAB_SIZE, random.integers(1, 6))
        return "".join(f" w{number}" for number in numbers)

    columns = ["prompt", "completion"] if kind == "sft" else ["prompt", "chosen", "rejected"]
    return [{column: text() for column in columns} for _ in range(count)]


def rows_of(kind, folder, count=10, view=None):
    st.tokenize(examples(kind, count), folder, tokenizer=new_tokenizer(), overwrite=True)
    view = view or (st.documents if kind == "sft" else st.pairs)
    return view(st.open_corpus(folder), 24, pad_id=0)


def new_trainer(kind, folder, data, *, lora=False, model=None, **arguments):
    quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1}
    defaults = {"learning_rate": 0.01, "save_strategy": "no", "num_train_epochs": 2}
    config = trl.SFTConfig if kind == "sft" else trl.DPOConfig
    reference = {"ref_model": new_model()} if kind == "dpo" and not lora else {}
    trainer = (THEIRS if isinstance(data, datasets.Dataset) else OURS)[kind](
        model or new_model(),
        args=config(str(folder), **quiet | defaults | arguments),
        train_dataset=data,
        eval_dataset=data,
        processing_class=new_tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1) if lora else None,
        **reference,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def five_pairs(folder, batch_size):
    """On two ranks, the second has only filler in an epoch's last step."""
    pipeline = st.Pipeline(rows_of("dpo", folder / "pairs", 5), batch_size, last_batch="pad")
    trainer = new_trainer("dpo", folder, pipeline, loss_type=["sigmoid", "ipo"])
    trainer.train()
    results = {key: logged(trainer, key) for key in ("loss", "rewards/margins", "entropy")}
    predicted = trainer.predict(pipeline)
    results["evaluation"] = predicted.metrics["test_loss"]
    return results | {"answers": [row[row >= 0].tolist() for row in predicted.label_ids[1]]}


if __name__ == "__main__":
    folder, _ = setting.job_arguments()
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    setting.report(rank, five_pairs(folder / str(rank), 2))
    setting.leave_group()
