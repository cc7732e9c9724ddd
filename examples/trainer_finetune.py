"""Fine-tune with the Hugging Face Trainer on packed examples whose prompts are not trained on.

python -m examples.trainer_finetune
"""

import tempfile
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

import streamtok as st
from examples.toy_data import PAD_ID, VOCAB_SIZE, documents
from streamtok.integrations.huggingface import Trainer

PROMPT_TOKENS = 4


def new_trainer(folder: Path) -> Trainer:
    rows = st.packed(st.open_corpus(folder / "data"), 64, pad_id=PAD_ID)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    return Trainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=1, **sizes)),
        TrainingArguments(
            folder / "run",
            num_train_epochs=1,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            learning_rate=0.02,
            save_steps=20,
            disable_tqdm=True,
        ),
        train_dataset=rows[20:],
        eval_dataset=rows[:20],
    )


def main(folder: Path) -> None:
    examples = [(d, [i >= PROMPT_TOKENS for i in range(len(d))]) for d in documents(800)]
    st.write(folder / "data", examples, dtype="uint16")

    for name, checkpoint in ("unbroken", None), ("resumed", str(folder / "run/checkpoint-20")):
        trainer = new_trainer(folder)
        trainer.train(resume_from_checkpoint=checkpoint)
        print(f"{name}: validation loss {trainer.evaluate()['eval_loss']:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
