"""Train with Lightning, stop within the epoch, and resume from the checkpoint.

python -m examples.lightning_loop
"""

import tempfile
from pathlib import Path

import lightning as L
import torch

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss
from examples.toy_data import VOCAB_SIZE, walk
from streamtok.integrations.lightning import PipelineDataModule


class LanguageModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = TinyGPT(VOCAB_SIZE, 32, layers=1)

    def training_step(self, batch: dict) -> torch.Tensor:
        return next_token_loss(
            self.model(batch["inputs"]), batch["targets"], batch.get("loss_mask")
        )

    def validation_step(self, batch: dict) -> None:
        loss = next_token_loss(self.model(batch["inputs"]), batch["targets"], batch["loss_mask"])
        self.log("loss", loss, batch_size=int(batch["loss_mask"].sum()), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(*, max_steps: int = -1, checkpoint: Path | None = None) -> L.Trainer:
    corpus = st.open_corpus(walk(22_000))
    data = PipelineDataModule(
        st.Pipeline(st.windows(corpus[1_000:], 32), batch_size=16),
        val=st.Pipeline(st.windows(corpus[:1_000], 32), batch_size=16, evaluation=True),
    )
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(max_epochs=1, max_steps=max_steps, logger=False, enable_checkpointing=False)
    trainer.fit(LanguageModel(), data, ckpt_path=checkpoint)
    return trainer


def main(checkpoint: Path) -> None:
    fit(max_steps=15).save_checkpoint(checkpoint)
    for name, trainer in ("unbroken", fit()), ("resumed", fit(checkpoint=checkpoint)):
        print(f"{name}: validation loss {trainer.callback_metrics['loss']:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "step-15.ckpt"))
