"""TRL's trainers on its own datasets and on pipelines. As a job, two ranks share five pairs."""

import copy

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl

import streamtok as st
from streamtok.integrations.trl import DPOTrainer, RewardTrainer, SFTTrainer
from tests.integrations import setting
from tests.integrations.huggingface_job import new_model

OURS = {"sft": SFTTrainer, "dpo": DPOTrainer, "reward": RewardTrainer}
THEIRS = {"sft": trl.SFTTrainer, "dpo": trl.DPOTrainer, "reward": trl.RewardTrainer}
CONFIGS = {"sft": trl.SFTConfig, "dpo": trl.DPOConfig, "reward": trl.RewardConfig}
# As in ChatML, a token that is not learnt follows the end of each turn.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}w3 "
    "{% generation %}{{ m.content }} <end>{% endgeneration %} w4 "
    "{% else %}w2 {{ m.content }} <end> w4 {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w3 {% endif %}"
)
_EXPERTS = {"num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "pad_token_id": 0},
}


def new_tokenizer(prefix="w"):
    words = ["<pad>", "<end>", *(f"{prefix}{number}" for number in range(2, setting.VOCAB_SIZE))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def examples(kind, count=10):
    random = np.random.default_rng(0)

    def text():
        numbers = random.integers(2, setting.VOCAB_SIZE, random.integers(1, 6))
        return "".join(f" w{number}" for number in numbers)

    columns = ["prompt", "completion"] if kind == "sft" else ["prompt", "chosen", "rejected"]
    return [{column: text() for column in columns} for _ in range(count)]


def chats(kind, count=10):
    def turn(role, text):
        return [{"role": role, "content": text.strip()}]

    if kind == "sft":
        return [
            {"messages": turn("user", row["prompt"]) + turn("assistant", row["completion"])}
            for row in examples(kind, count)
        ]
    return [
        {key: turn("user" if key == "prompt" else "assistant", text) for key, text in row.items()}
        for row in examples(kind, count)
    ]


def corpus_of(records, folder, **options):
    st.tokenize(records, folder, tokenizer=new_tokenizer(), overwrite=True, **options)
    return st.open_corpus(folder)


def model_for(kind, family="llama"):
    model = new_model(family, **MODELS[family])
    if kind != "reward":
        return model
    model.config.num_labels = 1
    return transformers.AutoModelForSequenceClassification.from_config(model.config)


def rows_of(kind, folder, count=10, view=None):
    st.tokenize(examples(kind, count), folder, tokenizer=new_tokenizer(), overwrite=True)
    view = view or (st.documents if kind == "sft" else st.pairs)
    return view(st.open_corpus(folder), 24, pad_id=0)


def new_trainer(kind, folder, data, *, lora=False, model=None, evaluation=None, **arguments):
    quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1}
    defaults = {"learning_rate": 0.01, "save_strategy": "no", "num_train_epochs": 2}
    model = model or model_for(kind)
    reference = {"ref_model": copy.deepcopy(model)} if kind == "dpo" and not lora else {}
    trainer = (THEIRS if isinstance(data, datasets.Dataset) else OURS)[kind](
        model,
        args=CONFIGS[kind](str(folder), **quiet | defaults | arguments),
        train_dataset=data,
        eval_dataset=data if evaluation is None else evaluation,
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
    corpus = pipeline.rows.corpus
    reward = new_trainer("reward", folder, corpus, per_device_train_batch_size=batch_size)
    reward.train()
    results |= {f"reward {key}": logged(reward, key) for key in ("loss", "margin", "num_tokens")}
    corpus, experts = corpus_of(chats("sft", 5), folder / "chats"), model_for("sft", "gpt_oss")
    dense = new_trainer("sft", folder, corpus, per_device_eval_batch_size=batch_size)
    results["sft evaluation"] = dense.evaluate()["eval_loss"]
    sft = new_trainer("sft", folder, corpus, model=experts, per_device_train_batch_size=batch_size)
    sft.train()
    results["num_tokens"] = logged(sft, "num_tokens")
    return results | {"answers": [row[row >= 0].tolist() for row in predicted.label_ids[1]]}


if __name__ == "__main__":
    folder, _ = setting.job_arguments()
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    setting.report(rank, five_pairs(folder / str(rank), 2))
    setting.leave_group()
