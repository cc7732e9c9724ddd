"""The real Trainer and Accelerate, with tiny models built from their configs."""

import json
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import streamtok as st
from tests.trainers import setting

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hf():
    """Imported late, so that collecting the quick tests does not wait for transformers."""
    pytest.importorskip("transformers")
    from tests.trainers import huggingface_job

    return huggingface_job


@pytest.fixture(scope="module")
def model_inputs(hf):
    from streamtok.integrations.huggingface import model_inputs

    return model_inputs


@pytest.fixture(scope="module")
def jobs(hf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return [setting.launch("huggingface_job", folder, world_size) for world_size in (2, 3)]


def loss_alone(model, documents):
    """The mean loss per target, with each document given to the model by itself."""
    with torch.no_grad():
        tokens = [torch.tensor([document]) for document in documents]
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in tokens)
    return total.item() / sum(len(document) - 1 for document in documents)


def one_batch(rows):
    return next(iter(st.Pipeline(rows, len(rows) + 1, last_batch="pad")))


def pipeline_of(batch_size, count=96, **options):
    return st.Pipeline(setting.counting_rows(count), batch_size, **options)


# What the model is given


def test_labels_are_shifted_once_and_every_unmasked_target_counts(hf, model_inputs):
    model, batch = hf.new_model(), next(iter(pipeline_of(6)))
    counted = torch.rand(6, 4) < 0.7
    counted[0] = True
    logits = model(batch["inputs"]).logits

    inputs = model_inputs(batch, model)
    masked = model_inputs(batch | {"loss_mask": counted}, model)

    assert inputs["input_ids"][:, 1:].equal(inputs["labels"][:, 1:])
    losses = F.cross_entropy(logits.transpose(1, 2), batch["targets"], reduction="none")
    torch.testing.assert_close(model(**inputs).loss, losses.mean())
    torch.testing.assert_close(model(**masked).loss, losses[counted].mean())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_documents_have_the_loss_they_have_alone(hf, model_inputs, kind, attention):
    corpus, documents = setting.ragged_corpus()
    model = hf.new_model(kind, attn_implementation=attention).eval()

    inputs = model_inputs(one_batch(st.packed(corpus, 24, pad_id=0)), model)

    assert model(**inputs).loss.item() == pytest.approx(loss_alone(model, documents), rel=1e-5)
    unmasked = model(**inputs, attention_mask=torch.ones_like(inputs["labels"])).loss
    assert unmasked.item() != pytest.approx(loss_alone(model, documents), rel=1e-4)


def test_rows_are_joined_into_one_for_flash_attention(hf, model_inputs):
    import transformers

    # Stands in for the GPU kernel. The rows are laid out for it all the same.
    name = "like_flash"
    transformers.AttentionInterface.register(name, transformers.AttentionInterface()["sdpa"])
    masks = transformers.AttentionMaskInterface
    masks.register(name, masks()["sdpa"])
    corpus, documents = setting.ragged_corpus()
    model = hf.new_model().eval()
    model.config._attn_implementation = name

    inputs = model_inputs(one_batch(st.packed(corpus, 24, pad_id=0)), model)

    assert len(inputs["input_ids"]) == 1
    assert model(**inputs).loss.item() == pytest.approx(loss_alone(model, documents), rel=1e-5)


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_model_that_mixes_packed_documents_is_refused_but_takes_one_a_row(hf, model_inputs, kind):
    corpus, documents = setting.ragged_corpus()
    model = hf.new_model(kind).eval()

    with pytest.raises(ValueError, match="see each other"):
        model_inputs(one_batch(st.packed(corpus, 24, pad_id=0)), model)
    inputs = model_inputs(one_batch(st.documents(corpus, 24, pad_id=0)), model)
    assert model(**inputs).loss.item() == pytest.approx(loss_alone(model, documents), rel=1e-5)


def test_trying_the_model_out_leaves_its_mode_the_random_state_and_autocast_alone(hf, model_inputs):
    model = hf.new_model("gpt2").train()
    batch = one_batch(st.packed(setting.ragged_corpus()[0], 24, pad_id=0))
    before = torch.get_rng_state()

    with torch.autocast("cpu"):
        inputs = model_inputs(batch, model)
        assert model.training and torch.get_rng_state().equal(before)
        loss = model(**inputs).loss
    loss.backward()

    assert all(parameter.grad is not None for parameter in model.parameters())


# Trainer, in one process


@pytest.mark.parametrize("repeat", [False, True])
def test_the_trainer_resumes_from_every_checkpoint_as_if_unbroken(hf, tmp_path, repeat):
    # Seven batches make an epoch, so its last optimizer step has only one.
    options = {"gradient_accumulation_steps": 3} | ({"max_steps": 6} if repeat else {})
    saving = {"save_strategy": "steps", "save_steps": 1}
    whole = hf.Recording(tmp_path, pipeline_of(4, 30, repeat=repeat), **options, **saving)
    whole.train()

    plain = pipeline_of(4, 30, repeat=repeat)
    first = [row for batch in islice(plain, 7) for row in setting.numbers(batch["inputs"])]
    assert [len(rows) for rows in whole.rows] == ([12] * 6 if repeat else [12, 12, 4] * 2)
    assert whole.rows[:2] == [sorted(first[:12]), sorted(first[12:24])]
    for step in range(1, 7):
        pipeline = pipeline_of(4, 30, repeat=repeat)
        resumed = hf.Recording(tmp_path, pipeline, **options)
        resumed.train(str(tmp_path / f"checkpoint-{step}") if step < 6 else True)
        assert resumed.rows == whole.rows[step:]
        assert resumed.losses == pytest.approx(whole.losses)
        assert resumed.state.epoch == whole.state.epoch
        assert pipeline.stats().batches == sum(map(len, resumed.rows)) // 4


@pytest.mark.parametrize("batch_size", [2, 5, 16])
def test_after_a_change_of_batch_size_the_run_ends_with_its_epochs(hf, tmp_path, batch_size):
    options = {"gradient_accumulation_steps": 2}
    saving = {"save_strategy": "steps", "save_steps": 4, "max_steps": 4}
    before = hf.Recording(tmp_path, pipeline_of(4, 50, last_batch="keep"), **options, **saving)
    before.train()

    after = hf.Recording(tmp_path, pipeline_of(batch_size, 50, last_batch="keep"), **options)
    after.train(True)

    assert sorted(chain(*before.rows, *after.rows)) == sorted([*range(50)] * 2)
    assert after.state.global_step == after.state.max_steps


def test_a_checkpoint_taken_between_fetching_and_stepping_points_before_the_fetch(hf, tmp_path):
    import transformers

    class SaveEarly(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:  # As the trainer's own handler of SIGTERM does.
                whole._save_checkpoint(whole.model, trial=None)

    options = {"gradient_accumulation_steps": 3, "max_steps": 4}
    whole = hf.Recording(tmp_path, pipeline_of(4), callbacks=[SaveEarly()], **options)
    whole.train()
    resumed = hf.Recording(tmp_path, pipeline_of(4), **options)
    resumed.train(True)

    assert resumed.rows == whole.rows[2:]


def test_a_checkpoint_of_other_data_is_refused_unless_the_user_moves_on_purpose(hf, tmp_path):
    hf.Recording(tmp_path, pipeline_of(12), max_steps=2, save_strategy="steps").train()
    state_file = tmp_path / "checkpoint-2" / "streamtok.json"
    pipeline = pipeline_of(12)
    pipeline.load_state_dict(json.loads(state_file.read_text()))
    assert pipeline.step == 2

    with pytest.raises(st.CheckpointError, match="seed"):
        hf.Recording(tmp_path, pipeline_of(12, seed=1)).train(True)
    state_file.unlink()
    with pytest.raises(st.CheckpointError, match="ignore_data_skip"):
        hf.Recording(tmp_path, pipeline_of(12)).train(True)
    moved = hf.Recording(tmp_path, pipeline_of(12, seed=1), max_steps=12, ignore_data_skip=True)
    moved.train(True)
    assert moved.rows == setting.plain_run(12, epochs=2, seed=1)[:10]


def test_a_run_that_moved_to_other_data_keeps_its_length_when_resumed(hf, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3, "num_train_epochs": 1}
    hf.Recording(tmp_path, pipeline_of(12), **saving).train()
    moved = hf.Recording(tmp_path, pipeline_of(12, seed=1), ignore_data_skip=True, **saving)
    moved.train(str(tmp_path / "checkpoint-3"))

    resumed = hf.Recording(tmp_path, pipeline_of(12, seed=1), num_train_epochs=1)
    resumed.train(str(tmp_path / "checkpoint-6"))

    assert moved.rows == setting.plain_run(12, seed=1)[:5]
    assert resumed.rows == moved.rows[3:]


def test_a_batch_size_that_contradicts_the_pipelines_is_refused(hf, tmp_path):
    with pytest.raises(ValueError, match="batch_size, 4"):
        hf.Recording(tmp_path, pipeline_of(4), per_device_train_batch_size=2).train()


def test_every_evaluation_scores_each_target_once(hf, tmp_path):
    evaluations = {"small": hf.evaluation_pipeline(2), "large": hf.evaluation_pipeline(7)}
    options = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4}
    trainer = hf.Recording(tmp_path, pipeline_of(12), evaluation=evaluations, **options)
    trainer.train()

    expected = pytest.approx(loss_alone(trainer.model, setting.ragged_corpus()[1]), rel=1e-5)
    assert trainer.rows == setting.plain_run(12)[:4]
    assert trainer.state.log_history[-3]["eval_small_loss"] == expected
    assert trainer.state.log_history[-2]["eval_large_loss"] == expected
    assert trainer.predict(evaluations["large"]).metrics["test_loss"] == expected
    with pytest.raises(ValueError, match="must end"):
        trainer.evaluate(pipeline_of(4, repeat=True))


def test_an_unusable_evaluation_is_refused_before_the_first_step(hf, tmp_path):
    train = pipeline_of(12)
    for evaluation, error, message in [
        (train, st.UsageError, "training pipeline"),
        ({"web": pipeline_of(12, repeat=True)}, ValueError, "must end"),
        (train.rows, TypeError, "takes a Pipeline"),
    ]:
        trainer = hf.Recording(tmp_path, train, evaluation=evaluation, eval_strategy="epoch")
        with pytest.raises(error, match=message):
            trainer.train()
    with pytest.raises(st.UsageError, match="training pipeline"):
        trainer.evaluate(train)
    with pytest.raises(TypeError, match="takes a Pipeline"):
        hf.Recording(tmp_path, train.rows).train()
    assert train.step == 0


@pytest.mark.parametrize("skipped", [[1], [0, 3], [6, 7, 8]])
def test_a_run_with_skips_resumes_from_every_checkpoint_as_if_unbroken(hf, tmp_path, skipped):
    pipeline, options = pipeline_of(12), {"gradient_accumulation_steps": 3}
    pipeline.skip(skipped)
    whole = hf.Recording(tmp_path, pipeline, save_strategy="steps", save_steps=1, **options)
    whole.train()

    kept = [rows for n, rows in enumerate(setting.plain_run(12, epochs=2)) if n not in skipped]
    assert sorted(chain(*whole.rows)) == sorted(chain(*kept))
    for step in range(1, len(whole.rows)):
        resumed = hf.Recording(tmp_path, pipeline_of(12), **options)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert resumed.rows == whole.rows[step:]
        assert resumed.losses == pytest.approx(whole.losses)


def test_a_transformers_that_lacks_a_hook_for_resuming_is_refused(hf, tmp_path, monkeypatch):
    monkeypatch.delattr("transformers.Trainer.get_resumed_dataloader")

    with pytest.raises(RuntimeError, match="get_resumed_dataloader"):
        hf.Recording(tmp_path, pipeline_of(4))


def test_records_reach_the_model_as_they_are_collated(hf, tmp_path):
    documents = setting.ragged_corpus()[1]
    items = [{"input_ids": document, "labels": document} for document in documents]
    rows = st.records(items, collate=st.pad_collate(0))
    trainer = hf.Recording(tmp_path, st.Pipeline(rows, 8), num_train_epochs=1)
    trainer.train()

    loss = trainer.evaluate(st.Pipeline(rows, 8, last_batch="pad"))["eval_loss"]

    assert len(trainer.rows) == 5
    assert loss == pytest.approx(loss_alone(trainer.model, documents), rel=1e-5)


def test_a_mixture_trains_and_resumes(hf, tmp_path):
    def mixture():
        sources = {"a": setting.counting_rows(5), "b": setting.counting_rows(90)}
        return st.Pipeline(st.mix(sources, weights={"a": 1, "b": 1}), 4)

    whole = hf.Recording(tmp_path, mixture(), max_steps=5, save_strategy="steps", save_steps=3)
    whole.train()
    resumed = hf.Recording(tmp_path, mixture(), max_steps=5)
    resumed.train(str(tmp_path / "checkpoint-3"))

    assert whole.rows == [setting.numbers(batch["inputs"]) for batch in islice(mixture(), 5)]
    assert resumed.rows == whole.rows[3:]


# Several processes


@pytest.mark.parametrize("glue", ["once", "accelerate"])
def test_two_processes_get_twelve_batches_each_and_every_row_once(jobs, glue):
    ranks = jobs[0][glue]

    assert [len(batches) for batches in ranks] == [12, 12]
    assert setting.joined(ranks) == setting.plain_run(8)


def test_two_processes_resumed_on_two_or_three_match_one_in_rows_and_loss(hf, jobs, tmp_path):
    two, three = jobs
    alone = hf.Recording(tmp_path, pipeline_of(12))
    alone.train()

    assert setting.joined(two["rows"]) == alone.rows == setting.plain_run(12, epochs=2)
    assert two["again"] == [rows[5:] for rows in two["rows"]]
    assert setting.joined(three["rows"]) == alone.rows[5:]
    assert setting.joined(three["resized"]) == setting.plain_run(6, epochs=2)[10:]
    for job in jobs:
        np.testing.assert_allclose(job["losses"][0], alone.losses, rtol=1e-3)


def test_packed_rows_and_filler_train_alike_on_any_number_of_processes(hf, jobs, tmp_path):
    alone = hf.packed_losses(tmp_path, 12)

    assert len(alone) == 4
    for job in jobs:
        np.testing.assert_allclose(job["packed"][0], alone, rtol=1e-3)


def test_the_evaluation_loss_is_the_same_on_any_number_of_processes(hf, jobs):
    expected = loss_alone(hf.new_model(), setting.ragged_corpus()[1])

    losses = [loss for job in jobs for loss in (*job["loss True"], *job["loss False"])]
    assert losses == pytest.approx([expected] * 10, rel=1e-5)


def test_a_pipeline_that_the_processes_cannot_share_is_refused(jobs):
    unsharded, uneven = jobs[0]["refusals"][1]

    assert "rank 0 of 1" in unsharded and 'last_batch="pad"' in uneven


def test_accelerate_steps_at_an_epochs_end_and_resumes_on_another_world_size(jobs):
    two, three = jobs
    before, after = setting.joined(two["accelerate"])[:5], setting.joined(three["accelerate"])

    assert two["stepped"] == [[5, 10, 12]] * 2
    assert sorted(chain(*before, *after)) == sorted(chain(*setting.plain_run(8)[:11]))
