"""The real Lightning trainer, stopped and resumed in each of the ways it can be."""

import json
from itertools import chain, islice, pairwise

import pytest
import torch

import streamtok as st
from tests.integrations import setting

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*not resumable")]


@pytest.fixture(scope="module")
def lit():
    """Imported late, so that collecting the quick tests does not wait for Lightning."""
    pytest.importorskip("lightning")
    from tests.integrations import lightning_job

    return lightning_job


def test_the_pipelines_deliver_on_the_trainers_device(lit):
    data = lit.new_data(4)
    data.trainer = lit.new_trainer()
    data.trainer.strategy.connect(lit.Recording())
    data.trainer.strategy._root_device = torch.device("meta")

    data.setup("fit")

    for loader in data.train_dataloader(), data.val_dataloader():
        assert next(iter(loader))["inputs"].is_meta


def stream(batch_size, count, num_batches):
    pipeline = st.Pipeline(setting.counting_rows(count), batch_size, repeat=True)
    return [setting.numbers(batch["inputs"]) for batch in islice(pipeline, num_batches)]


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize(
    "saving",
    [
        {"every_n_train_steps": 1},
        {"save_on_train_epoch_end": True},
        {"save_on_train_epoch_end": False},
    ],
    ids=["each step", "epoch end", "validation end"],
)
@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 6}], ids=["epochs", "steps"])
def test_every_checkpoint_resumes_as_if_unbroken(
    lit, tmp_path, limit, saving, validates, estimates
):
    # Five batches make an epoch, so its last optimizer step has only one.
    options = {"accumulate_grad_batches": 2, "val_check_interval": 1} | limit
    whole = lit.Recording()
    trainer = lit.new_trainer(lit.saver(tmp_path, **saving), **options)
    trainer.fit(whole, lit.new_data(4, 22, validates=validates))

    assert whole.rows == setting.plain_run(4, epochs=2, count=22)
    assert list(tmp_path.iterdir()) or not validates
    for path in tmp_path.iterdir():
        resumed, data = lit.Recording(estimates=estimates), lit.new_data(4, 22, validates=validates)
        lit.new_trainer(**options).fit(resumed, data, ckpt_path=path)
        trained = [0, 2, 4, 5, 7, 9, 10][int(path.stem.partition("-")[0])]
        assert resumed.rows == whole.rows[trained:], path
        assert resumed.estimate == (6 if estimates else None)
        torch.testing.assert_close(resumed.table.weight, whole.table.weight)


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("how", ["fails_at", "stops_at"])
@pytest.mark.parametrize("batches", range(1, 9))
def test_a_run_cut_short_resumes_at_its_last_optimizer_step(lit, tmp_path, batches, how, repeat):
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    def fit(model, *callbacks, ckpt_path=None):
        limit = {"max_epochs": -1, "max_steps": 5} if repeat else {}
        trainer = lit.new_trainer(*callbacks, accumulate_grad_batches=2, **limit)
        trainer.fit(model, lit.new_data(4, 22, repeat=repeat), ckpt_path=ckpt_path)
        return trainer

    whole, resumed = lit.Recording(), lit.Recording(estimates=True)
    fit(whole)
    if how == "fails_at":
        with pytest.raises(ZeroDivisionError):
            fit(lit.Recording(fails_at=batches), OnExceptionCheckpoint(tmp_path, "cut"))
    else:
        fit(lit.Recording(stops_at=batches)).save_checkpoint(tmp_path / "cut.ckpt")
    fit(resumed, ckpt_path=tmp_path / "cut.ckpt")

    stepped = [0, 2, 4, 6, 8] if repeat else [0, 2, 4, 5, 7]
    assert resumed.rows == whole.rows[max(n for n in stepped if n <= batches) :]
    torch.testing.assert_close(resumed.table.weight, whole.table.weight)


@pytest.mark.parametrize("restores_late", [False, True])
def test_an_endless_pipeline_resumes_with_no_batch_lost_to_fetching_ahead(
    lit, tmp_path, restores_late
):
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class Strategy(SingleDeviceStrategy):
        restore_checkpoint_after_setup = restores_late  # As FSDP and DeepSpeed do.

    def fit(*callbacks, ckpt_path=None):
        model = lit.Recording(estimates=True)
        trainer = lit.new_trainer(*callbacks, max_epochs=1, max_steps=9, strategy=Strategy("cpu"))
        trainer.fit(model, lit.new_data(4, 22, repeat=True), ckpt_path=ckpt_path)
        return model.rows

    assert fit(lit.saver(tmp_path, every_n_train_steps=4)) == stream(4, 22, 9)
    assert fit(ckpt_path=tmp_path / "4.ckpt") == stream(4, 22, 9)[4:]


def test_a_strategy_that_fetches_ahead_is_refused(lit):
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class Eager(SingleDeviceStrategy):
        def process_dataloader(self, dataloader):  # As XLA's does.
            return (batch for batch, _ in pairwise(dataloader))

    with pytest.raises(st.UsageError, match="Eager fetches batches ahead"):
        lit.new_trainer(strategy=Eager("cpu")).fit(lit.Recording(), lit.new_data(4))


@pytest.mark.parametrize("step", [3, 6])
@pytest.mark.parametrize("batch_size", [1, 5, 16])
def test_after_a_change_of_batch_size_the_run_ends_with_its_epochs(lit, tmp_path, batch_size, step):
    before, after = lit.Recording(), lit.Recording()
    trainer = lit.new_trainer(lit.saver(tmp_path, every_n_train_steps=3))
    trainer.fit(before, lit.new_data(4, 22, last_batch="keep"))

    data = lit.new_data(batch_size, 22, last_batch="keep")
    lit.new_trainer().fit(after, data, ckpt_path=tmp_path / f"{step}.ckpt")

    assert sorted(chain(*before.rows[:step], *after.rows)) == sorted([*range(22)] * 2)
    assert len(after.validated) == (2 if step == 3 else 1)


@pytest.mark.parametrize("repeat", [False, True])
def test_limited_epochs_go_on_through_the_data_and_resume(lit, tmp_path, repeat):
    options = {"limit_train_batches": 3, "max_epochs": 4}
    whole, resumed = lit.Recording(), lit.Recording()
    trainer = lit.new_trainer(lit.saver(tmp_path, every_n_train_steps=7), **options)
    trainer.fit(whole, lit.new_data(4, 20, repeat=repeat))
    data = lit.new_data(4, 20, repeat=repeat)
    lit.new_trainer(**options).fit(resumed, data, ckpt_path=tmp_path / "7.ckpt")

    assert (whole.rows, resumed.rows) == (stream(4, 20, 12), stream(4, 20, 12)[7:])


@pytest.mark.parametrize("repeat", [False, True])
def test_a_limited_epoch_that_was_stopped_is_finished_on_resume(lit, tmp_path, repeat):
    options = {"limit_train_batches": 4, "max_epochs": 3, "accumulate_grad_batches": 2}
    trainer, resumed, path = lit.new_trainer(**options), lit.Recording(), tmp_path / "cut.ckpt"
    trainer.fit(lit.Recording(stops_at=7), lit.new_data(4, 20, repeat=repeat))
    trainer.save_checkpoint(path)
    lit.new_trainer(**options).fit(resumed, lit.new_data(4, 20, repeat=repeat), ckpt_path=path)

    assert resumed.rows == stream(4, 20, 12)[6:]


@pytest.mark.parametrize("skipped", [[1], [0, 3], [7], [6, 7, 8]])
def test_an_epoch_with_skips_ends_with_a_step_and_a_validation_and_resumes(lit, tmp_path, skipped):
    from streamtok.integrations.lightning import PipelineDataModule

    def fit(*callbacks, ckpt_path=None):
        model, pipeline = lit.Recording(), st.Pipeline(setting.counting_rows(), 12)
        pipeline.skip(skipped)
        val = st.Pipeline(setting.counting_rows(7), 2, last_batch="pad")
        trainer = lit.new_trainer(*callbacks, accumulate_grad_batches=3, num_sanity_val_steps=0)
        trainer.fit(model, PipelineDataModule(pipeline, val=val), ckpt_path=ckpt_path)
        return model, trainer.global_step

    whole, steps = fit(lit.saver(tmp_path, every_n_train_steps=1))

    plain = setting.plain_run(12, epochs=2)
    assert whole.rows == [rows for step, rows in enumerate(plain) if step not in skipped]
    assert len(whole.validated) == 2
    assert steps == sum(-(-len({*range(n, n + 8)} - {*skipped}) // 3) for n in (0, 8))
    for step in range(1, steps):
        resumed, _ = fit(ckpt_path=tmp_path / f"{step}.ckpt")
        torch.testing.assert_close(resumed.table.weight, whole.table.weight)


@pytest.mark.parametrize("told", ["trainer", "pipeline"])
def test_the_pipelines_steps_are_the_optimizers(lit, told):
    data = lit.new_data(4, **{"global_batch_size": 12} if told == "pipeline" else {})
    model, trainer = (
        lit.Recording(),
        lit.new_trainer(accumulate_grad_batches=1 + 2 * (told == "trainer")),
    )
    trainer.fit(model, data)

    assert model.rows == setting.plain_run(4, epochs=2)
    assert trainer.global_step == data._built("train").step == 16


def test_a_limit_that_cuts_an_accumulation_short_resumes_exactly_or_is_refused(lit, tmp_path):
    options = {"limit_train_batches": 3, "max_epochs": 3, "accumulate_grad_batches": 2}
    trainer, resumed = (
        lit.new_trainer(lit.saver(tmp_path, every_n_train_steps=3), **options),
        lit.Recording(),
    )
    trainer.fit(lit.Recording(), lit.new_data(4))
    lit.new_trainer(**options).fit(resumed, lit.new_data(4), ckpt_path=tmp_path / "3.ckpt")

    assert resumed.rows == setting.plain_run(4)[5:9]
    with pytest.raises(ValueError, match="limit_train_batches"):
        lit.new_trainer(**options).fit(lit.Recording(), lit.new_data(4, global_batch_size=8))


def test_a_checkpoint_of_the_last_release_resumes_onto_the_same_rows(lit, tmp_path):
    saved = json.loads((setting.ROOT / "tests/integrations/released_checkpoints.json").read_text())
    path, resumed = tmp_path / "1.ckpt", lit.Recording()
    trainer = lit.new_trainer(lit.saver(tmp_path, every_n_train_steps=1), max_steps=1)
    trainer.fit(lit.Recording(), lit.new_data(4, 30))
    torch.save(torch.load(path) | saved["lightning"]["entries"], path)  # All but the weights.

    lit.new_trainer(accumulate_grad_batches=3).fit(resumed, lit.new_data(4, 30), ckpt_path=path)

    assert resumed.rows == saved["lightning"]["rows_after"]


def test_overfit_batches_gives_the_same_batches_in_each_epoch(lit):
    model = lit.Recording()
    lit.new_trainer(overfit_batches=2).fit(model, lit.new_data(12))

    assert model.rows == setting.plain_run(12)[:2] * 2


def test_several_validation_pipelines_run_in_turn(lit):
    from streamtok.integrations.lightning import PipelineDataModule

    def padded(count):
        return st.Pipeline(setting.counting_rows(count), 2, shuffle=False, last_batch="pad")

    model, train = lit.Recording(), padded(8)
    data = PipelineDataModule(train, val={"web": padded(3), "code": lambda: padded(5)})
    lit.new_trainer(num_sanity_val_steps=0).fit(model, data)

    assert model.validated == [[*range(3), *range(5)]] * 2


def test_a_default_pipeline_is_validated_and_predicted_whole_even_while_it_trains(lit):
    from streamtok.integrations.lightning import PipelineDataModule

    model, pipeline = lit.Recording(), st.Pipeline(setting.counting_rows(15), 4)
    data = PipelineDataModule(pipeline, val=pipeline, predict=pipeline)
    trainer = lit.new_trainer(num_sanity_val_steps=0, val_check_interval=2)
    trainer.fit(model, data)

    assert model.rows == setting.plain_run(4, epochs=2, count=15)
    assert model.validated == [list(range(15))] * 2
    assert list(chain(*trainer.predict(model, data))) == list(range(15))


@pytest.mark.parametrize("placed", [0, 2])
def test_a_new_trainer_starts_afresh_and_the_same_one_goes_on(lit, placed):
    from streamtok.integrations.lightning import PipelineDataModule

    pipeline = st.Pipeline(setting.counting_rows(22), 4, repeat=True)
    if placed:
        pipeline.seek(placed)
    model, data = lit.Recording(), PipelineDataModule(pipeline)
    lit.new_trainer(max_steps=3).fit(lit.Recording(), data)
    trainer = lit.new_trainer(max_steps=3)
    trainer.fit(model, data)
    trainer.fit_loop.epoch_loop.max_steps = 6
    trainer.fit(model, data)

    assert model.rows == stream(4, 22, 6 + placed)[placed:]


def test_every_validation_sees_each_row_once_in_the_same_order(lit):
    model, trainer, data = lit.Recording(), lit.new_trainer(), lit.new_data(48)
    trainer.fit(model, data)
    trainer.validate(model, data, verbose=False)

    sanity_check, first, second, third = model.validated
    assert sorted(first) == list(range(7))
    assert first == second == third and sanity_check == first[:4]


def test_a_checkpoint_of_other_data_is_refused_unless_the_user_moves_on_purpose(lit, tmp_path):
    path = tmp_path / "2.ckpt"
    trainer = lit.new_trainer(lit.saver(tmp_path, every_n_train_steps=2), max_steps=2)
    trainer.fit(lit.Recording(), lit.new_data(12))

    with pytest.raises(st.CheckpointError, match="seed"):
        lit.new_trainer().fit(lit.Recording(), lit.new_data(12, seed=1), ckpt_path=path)
    moved, data = lit.Recording(), lit.new_data(12, seed=1, resume_data=False)
    lit.new_trainer(max_steps=5).fit(moved, data, ckpt_path=path)
    assert moved.rows == setting.plain_run(12, seed=1)[:3]

    checkpoint = torch.load(path)
    del checkpoint["PipelineDataModule"]
    torch.save(checkpoint, path)
    with pytest.raises(st.CheckpointError, match="resume_data=False"):
        lit.new_trainer().fit(lit.Recording(), lit.new_data(12), ckpt_path=path)


def test_a_pipeline_shared_out_among_other_ranks_is_refused(lit):
    with pytest.raises(st.UsageError, match="rank 1 of 2"):
        lit.new_trainer().fit(lit.Recording(), lit.new_data(4, rank=1, world_size=2))


def test_two_processes_get_disjoint_rows_and_resume_on_two_or_one(lit, tmp_path):
    job = setting.launch("lightning_job", tmp_path, 2, starts_its_own=True)
    alone = lit.Recording()
    lit.new_trainer().fit(alone, lit.new_data(12), ckpt_path=tmp_path / "5.ckpt")

    assert setting.joined(job["whole"]) == setting.plain_run(6, epochs=2)
    assert job["resumed"] == [rows[10:] for rows in job["whole"]]
    assert setting.joined(job["validated"]) == [list(range(7))] * 2
    assert alone.rows == setting.plain_run(12, epochs=2)[5:]
    assert job["scored"] == [5, 5]
    assert job["predicted"] == [[[0, 1], [2, 3], [4]]] * 2
    assert job["one"] == [[0], []]
