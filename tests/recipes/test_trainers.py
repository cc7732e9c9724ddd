"""A trainer runs a recipe to its end."""

from dataclasses import replace

import pytest
import torch

import streamtok as st
from tests.recipes.kitchen import steps_of

pytestmark = pytest.mark.slow


def test_hugging_faces_trainer_gets_every_step(cook, folder, tmp_path):
    transformers = pytest.importorskip("transformers")
    from streamtok.integrations.huggingface import Trainer

    expected, seen = steps_of(cook()), []

    class Model(torch.nn.Linear):
        def forward(self, input_ids, labels=None, **_):
            seen.extend(input_ids[:, 1].tolist())
            return {"loss": self.weight.sum()}

    pipeline = st.Pipeline.from_recipe(folder / "run.yaml", 4)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=len(pipeline.steps()),
        gradient_accumulation_steps=2,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    for wrong in (-1, 27):
        with pytest.raises(ValueError, match="Set max_steps=26"):
            Trainer(
                Model(1, 1), replace(arguments, max_steps=wrong), train_dataset=pipeline
            ).train()
    Trainer(Model(1, 1), arguments, train_dataset=pipeline).train()

    assert sorted(seen) == sorted(row[0] for rows in expected.values() for row in rows)


@pytest.mark.parametrize(
    "limits", [{}, {"max_steps": 26}, {"max_steps": 99}, {"limit_train_batches": 10}], ids=str
)
def test_lightning_gets_every_step_and_stops(cook, folder, limits):
    lightning = pytest.importorskip("lightning")
    from streamtok.integrations.lightning import PipelineDataModule

    expected, seen = steps_of(cook()), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            seen.extend(batch["targets"][:, 0].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=-1, **limits)
    trainer.fit(Model(), PipelineDataModule(st.Pipeline.from_recipe(folder / "run.yaml", 4)))

    assert trainer.global_step == 26
    assert sorted(seen) == sorted(row[0] for rows in expected.values() for row in rows)
