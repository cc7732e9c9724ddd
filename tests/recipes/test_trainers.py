"""A trainer runs a recipe to its end."""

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
    Trainer(Model(1, 1), arguments, train_dataset=pipeline).train()

    assert sorted(seen) == sorted(row[0] for rows in expected.values() for row in rows)
