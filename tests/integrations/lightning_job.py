"""Tiny Lightning runs. As a job, Lightning's own launcher starts the second process."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import streamtok as st
from streamtok.integrations.lightning import PipelineDataModule
from tests.integrations import setting


class Recording(L.LightningModule):
    """A bigram model that notes the rows of each batch."""

    def __init__(self, *, estimates=False, fails_at=None, stops_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(setting.VOCAB_SIZE, 2)
        self.rows, self.validated, self.estimate = [], [], None
        self.estimates, self.fails_at, self.stops_at = estimates, fails_at, stops_at

    def training_step(self, batch):
        if len(self.rows) == self.fails_at:
            raise ZeroDivisionError
        self.rows.append(setting.numbers(batch["inputs"]))
        self.trainer.should_stop = len(self.rows) == self.stops_at
        return (self.table(batch["inputs"]) - batch["targets"][..., None].sin()).square().mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        counts = batch.get("loss_mask", batch["targets"] >= 0)[:, 0]
        self.validated[-1] += setting.numbers(batch["inputs"][counts])
        if "loss_mask" not in batch:
            self.log("rows", float(len(batch["inputs"])), reduce_fx="sum", sync_dist=True)

    def predict_step(self, batch):
        return (batch["inputs"][:, 0] // setting.SEQ_LEN).tolist()

    def configure_optimizers(self):
        if self.estimates:
            self.estimate = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 1.0, momentum=0.9)


def new_trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 2, "enable_checkpointing": bool(callbacks)}
    return L.Trainer(callbacks=list(callbacks), **quiet | defaults | options)


def saver(folder, **options):
    return ModelCheckpoint(
        folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **options
    )


def new_data(batch_size, count=96, *, validates=True, resume_data=True, **options):
    train = st.Pipeline(setting.counting_rows(count), batch_size, **options)
    val = st.Pipeline(setting.counting_rows(7), 2, last_batch="pad") if validates else None
    return PipelineDataModule(train, val=val, resume_data=resume_data)


def main():
    folder, world_size = setting.job_arguments()
    options = {"devices": world_size, "strategy": "ddp", "accumulate_grad_batches": 2}
    # Both are built before any process group, and in the first process before any sign of one.
    data, fresh_data = new_data(3), new_data(3)
    whole, resumed = Recording(), Recording(estimates=True)

    new_trainer(saver(folder, every_n_train_steps=5), **options).fit(whole, data)
    trainer = new_trainer(**options)
    trainer.fit(resumed, fresh_data, ckpt_path=folder / "5.ckpt")

    results = {"whole": whole.rows, "resumed": resumed.rows, "validated": whole.validated[1:]}
    # The last step of five rows has one, so the second process has none.
    five, one = (lambda n=n: st.Pipeline(setting.counting_rows(n), 2, repeat=True) for n in (5, 1))
    held_out, model = PipelineDataModule(val=five, predict=five), Recording()
    results["scored"] = trainer.validate(model, held_out, verbose=False)[0]["rows"]
    results["predicted"] = trainer.predict(model, held_out)
    trainer.validate(model, PipelineDataModule(val=one), verbose=False)
    results["one"] = model.validated[-1]
    setting.report(trainer.global_rank, results)
    setting.leave_group()


if __name__ == "__main__":
    main()
