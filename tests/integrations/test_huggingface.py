"""The real Trainer and Accelerate, with tiny models built from their configs."""

import json
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import streamtok as st
from tests.integrations import setting

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hf():
    """Imported late, so that collecting the quick tests does not wait for transformers."""
    pytest.importorskip("transformers")
    from tests.integrations import huggingface_job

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
    """With a pipeline's own defaults, which a trainer would otherwise replace."""
    defaults = {"seed": 0, "last_batch": "drop"}
    return st.Pipeline(setting.counting_rows(count), batch_size, **defaults | options)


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
    corpus, documents = setting.ragged_corpus()
    model = hf.like_flash(hf.new_model().eval())

    inputs = model_inputs(one_batch(st.packed(corpus, 24, pad_id=0)), model)

    assert len(inputs["input_ids"]) == 1
    assert model(**inputs).loss.item() == pytest.approx(loss_alone(model, documents), rel=1e-5)


def test_a_rows_padding_is_one_flash_attention_sequence(hf, model_inputs):
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    corpus, documents = setting.ragged_corpus()
    batch = one_batch(st.documents(corpus, 24, pad_id=0, multiple_of=24))
    before = batch["position_ids"].clone()

    inputs = model_inputs(batch, hf.like_flash(hf.new_model()))

    (edges, _), _ = prepare_fa_kwargs_from_position_ids(inputs["position_ids"])
    assert len(edges) - 1 == 2 * len(documents) + 1  # The last row is filler.
    assert batch["position_ids"].equal(before)


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize("rows", ["windows", "packed"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_rows_as_long_as_the_context_stay_inside_it_and_score_every_target(
    hf, model_inputs, kind, rows, own_loss
):
    corpus, documents = setting.ragged_corpus()
    model = hf.new_model(kind, max_position_embeddings=9).eval()
    if rows == "packed":
        batch = one_batch(st.packed(corpus, 9, pad_id=0))
        expected = loss_alone(model, documents)
    else:
        batch = st.Pipeline(st.windows(corpus, 9), 5).peek()
        logits = model(batch["inputs"]).logits
        expected = F.cross_entropy(logits.transpose(1, 2), batch["targets"]).item()

    inputs = model_inputs(batch, model, own_loss=own_loss)

    columns = batch["segment_ids"].count_nonzero() if rows == "packed" and not own_loss else 9
    assert inputs["input_ids"].shape[1] == columns + own_loss
    assert inputs.get("position_ids", torch.tensor(0)).max() < 9
    assert model(**inputs).loss.item() == pytest.approx(expected, rel=1e-5)


def test_a_model_that_ignores_shift_labels_still_scores_the_last_target(hf, model_inputs):
    model, batch = hf.new_model("gpt2", max_position_embeddings=4).eval(), pipeline_of(6).peek()
    usual = model.loss_function
    model.loss_function = lambda *args, shift_labels=None, **kwargs: usual(*args, **kwargs)

    expected = F.cross_entropy(model(batch["inputs"]).logits.transpose(1, 2), batch["targets"])
    torch.testing.assert_close(model(**model_inputs(batch, model)).loss, expected)


@pytest.mark.parametrize("kind", ["bart", "opt"])
def test_a_decoder_that_does_not_shift_its_labels_is_given_the_targets(hf, model_inputs, kind):
    sizes = {
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 8,
        "init_std": 1.0,
    }
    model, batch = hf.new_model(kind, **sizes).eval(), pipeline_of(6).peek()

    expected = F.cross_entropy(model(batch["inputs"]).logits.transpose(1, 2), batch["targets"])
    torch.testing.assert_close(model(**model_inputs(batch, model)).loss, expected)


def test_a_batch_with_no_target_has_a_loss_and_gradients_of_zero(hf, model_inputs):
    model, batch = hf.new_model(), pipeline_of(2).peek()
    batch["loss_mask"] = torch.zeros(2, 4, dtype=torch.bool)

    for more in {}, {"num_items_in_batch": 0}:
        loss = model(**model_inputs(batch, model), **more).loss
        loss.backward()
        assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())
    model.lm_head.weight.data.fill_(torch.nan)
    batch["loss_mask"][0, 0] = True
    assert model(**model_inputs(batch, model)).loss.isnan()


def test_the_loss_mask_of_records_is_honoured(hf, model_inputs):
    items = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7], "loss_mask": [0, 0, 1]}]

    inputs = model_inputs(one_batch(st.records(items)), hf.new_model())

    assert inputs["labels"].tolist() == [[-100, -100, 7], [-100] * 3]


def test_an_attention_mask_that_would_join_packed_documents_is_refused(hf, model_inputs):
    batch = one_batch(st.packed(setting.ragged_corpus()[0], 24, pad_id=0))

    with pytest.raises(ValueError, match="attention_mask"):
        model_inputs(batch | {"attention_mask": batch["segment_ids"] > 0}, hf.new_model())


HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 10,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


@pytest.mark.parametrize("kind", [*HYBRIDS, "mixtral"])
def test_a_fresh_hybrid_is_refused_and_a_mixture_of_experts_is_not(hf, model_inputs, kind):
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.02}
    model = hf.new_model(kind, **sizes, **HYBRIDS.get(kind, {}))
    batch = one_batch(st.packed(setting.ragged_corpus()[0], 24, pad_id=0))

    with torch.inference_mode():  # As in Lightning's validation.
        if kind in HYBRIDS:
            with pytest.raises(ValueError, match="see each other"):
                model_inputs(batch, model)
        else:
            assert "position_ids" in model_inputs(batch, model.requires_grad_(False))


def test_a_compiled_model_is_tried_out_once_in_calls_that_are_not_compiled(hf, model_inputs):
    model, calls, graphs = hf.new_model(), [], []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    model.model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    batch = one_batch(st.packed(setting.ragged_corpus()[0], 24, pad_id=0))

    for _ in range(2):
        model_inputs(batch, model)

    assert (calls, graphs) == ([1, 1], [])
    assert all(parameter.grad is None for parameter in model.parameters())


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
    with pytest.raises(ValueError, match=r"per_device_train_batch_size .* batch_size=4"):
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


@pytest.mark.parametrize("layout", ["plain", "flash", "whole context"])
def test_a_default_pipeline_is_predicted_whole_and_in_order(hf, tmp_path, layout):
    corpus, documents = setting.ragged_corpus(15)
    model = hf.new_model(max_position_embeddings=9 if layout == "whole context" else 99)
    model = hf.like_flash(model) if layout == "flash" else model
    pipeline = st.Pipeline(st.documents(corpus, 9, pad_id=0, multiple_of=9), 8)

    result = hf.Recording(tmp_path, None, model).predict(pipeline)

    assert result.predictions.shape == (15, 10, setting.VOCAB_SIZE)
    assert [row[row >= 0].tolist() for row in result.label_ids] == [d[1:] for d in documents]
    assert result.metrics["test_loss"] == pytest.approx(loss_alone(model, documents), rel=1e-5)
    logits, labels = torch.tensor(result.predictions), torch.tensor(result.label_ids)
    again = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]).item()
    assert again == pytest.approx(result.metrics["test_loss"], rel=1e-5)


def test_evaluating_on_the_training_pipeline_leaves_its_cursor_alone(hf, tmp_path):
    train = pipeline_of(12, repeat=True)
    options = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 3}
    trainer = hf.Recording(tmp_path, train, evaluation=train, **options)
    trainer.train()

    assert trainer.rows == setting.plain_run(12)[:3]


def test_an_unusable_dataset_is_refused_before_the_first_step(hf, tmp_path):
    train, unshared = pipeline_of(12), pipeline_of(12, rank=1, world_size=2)
    trainer = hf.Recording(tmp_path, train, evaluation=unshared, eval_strategy="epoch")

    with pytest.raises(st.UsageError, match="rank 1 of 2"):
        trainer.train()
    with pytest.raises(st.UsageError, match="evaluation=True"):
        hf.Recording(tmp_path, pipeline_of(12, evaluation=True)).train()
    with pytest.raises(ValueError, match="repeat=True"):
        hf.Recording(tmp_path, pipeline_of({0: 12, 2: 4})).train()
    assert train.step == 0


def test_a_schedule_of_batch_sizes_trains_and_resumes(hf, tmp_path):
    def ramp():
        return pipeline_of({0: 2, 2: 6}, repeat=True)

    whole = hf.Recording(tmp_path, ramp(), max_steps=4, save_strategy="steps", save_steps=1)
    whole.train()
    resumed = hf.Recording(tmp_path, ramp(), max_steps=4)
    resumed.train(str(tmp_path / "checkpoint-1"))

    assert [len(rows) for rows in whole.rows] == [2, 2, 6, 6]
    assert resumed.rows == whole.rows[1:]


@pytest.mark.parametrize("placed", [None, 2])
def test_a_fresh_run_starts_at_step_zero_or_where_the_user_put_it(hf, tmp_path, placed):
    pipeline = pipeline_of(4, 16)
    if placed:
        pipeline.seek(placed)
    next(iter(pipeline))
    hf.Recording(tmp_path, pipeline, max_steps=1, save_strategy="steps").train()
    hf.Recording(tmp_path, pipeline, max_steps=3).train(True)

    trainer = hf.Recording(tmp_path, pipeline, num_train_epochs=1)
    trainer.train()

    assert trainer.rows == setting.plain_run(4, count=16)[placed:]


def test_arguments_that_ask_for_other_data_are_refused(hf, tmp_path):
    import transformers

    def train(collator=None, **arguments):
        trainer = hf.Recording(tmp_path, pipeline_of(4, seed=7), max_steps=1, **arguments)
        trainer.data_collator = collator or trainer.data_collator
        trainer.train()

    train(transformers.DefaultDataCollator(), data_seed=7)
    with pytest.raises(ValueError, match=r"data_seed .* seed=7"):
        train(data_seed=8)
    with pytest.raises(ValueError, match="train_sampling_strategy"):
        train(train_sampling_strategy="group_by_length")
    with pytest.raises(ValueError, match="data_collator"):
        train(lambda items: items)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_step_with_no_target_leaves_the_loss_finite(hf, tmp_path, smoothing):
    def without_targets(batch):
        is_learnt = batch["inputs"][:, :1] >= 8
        return batch | {"loss_mask": np.broadcast_to(is_learnt, batch["inputs"].shape).copy()}

    pipeline = pipeline_of(2, 4, shuffle=False, stages=[without_targets])
    options = {"label_smoothing_factor": smoothing, "logging_nan_inf_filter": False}
    model = hf.new_model("gpt2", max_position_embeddings=4)
    trainer = hf.Recording(tmp_path, pipeline, model, **options)
    trainer.train()

    assert trainer.losses[::2] == [0, 0] and min(trainer.losses[1::2]) > 1
    assert trainer.evaluate(pipeline)["eval_loss"] > 1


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

    assert len(trainer.rows) == 6
    assert loss == pytest.approx(loss_alone(trainer.model, documents), rel=1e-5)


def test_filler_is_never_scored_in_regression(hf, tmp_path):
    model, rows = hf.regression()
    padded = st.Pipeline(rows, 4, last_batch="pad")
    trainer = hf.Recording(tmp_path, padded, model)

    expected = model(**st.Pipeline(rows, 5).peek()).loss.item()
    assert trainer.evaluate(padded)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="filler"):
        trainer.train()
    hf.Recording(tmp_path, st.Pipeline(rows, 5, last_batch="pad"), model).train()


def test_a_mixture_trains_and_resumes(hf, tmp_path):
    def mixture():
        sources = {"a": setting.counting_rows(5), "b": setting.counting_rows(90)}
        return st.Pipeline(st.mix(sources, weights={"a": 1, "b": 1}), 4, seed=0)

    whole = hf.Recording(tmp_path, mixture(), max_steps=5, save_strategy="steps", save_steps=3)
    whole.train()
    resumed = hf.Recording(tmp_path, mixture(), max_steps=5)
    resumed.train(str(tmp_path / "checkpoint-3"))

    assert whole.rows == [setting.numbers(batch["inputs"]) for batch in islice(mixture(), 5)]
    assert resumed.rows == whole.rows[3:]


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("given", ["rows", "pipeline"])
def test_what_a_pipeline_was_not_told_comes_from_the_arguments(hf, tmp_path, caplog, given, drops):
    rows = setting.counting_rows(30)
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "seed": 5}
    data = rows if given == "rows" else st.Pipeline(rows, 4)
    with caplog.at_level("INFO", "streamtok"):
        trainer = hf.Recording(tmp_path, data, dataloader_drop_last=drops, **options)
        trainer.train()

    batches = setting.plain_run(4, count=30, seed=5, last_batch="drop" if drops else "keep")
    assert trainer.rows[:3] == [sorted(chain(*batches[n : n + 3])) for n in (0, 3, 6)]
    assert len(trainer.rows) == trainer.train_dataset.step == trainer.state.max_steps == 6
    assert "seed=5" in caplog.text


def test_a_pipeline_with_no_seed_takes_that_of_the_checkpoint(hf, tmp_path):
    rows, options = setting.counting_rows(30), {"save_strategy": "steps", "save_steps": 2}
    whole = hf.Recording(tmp_path, st.Pipeline(rows, 8), data_seed=3, **options)
    whole.train()
    resumed = hf.Recording(tmp_path, st.Pipeline(rows, 8), seed=4)
    resumed.train(str(tmp_path / "checkpoint-2"))

    assert whole.rows == setting.plain_run(8, epochs=2, count=30, seed=3, last_batch="keep")
    assert resumed.rows == whole.rows[2:]


def test_rows_that_were_found_and_skipped_stay_out_whatever_the_trainers_seed(hf, tmp_path):
    pipeline = st.Pipeline(setting.counting_rows(32), 4)
    pipeline.skip(sighting.step for sighting in pipeline.find(9 * setting.SEQ_LEN + 1))
    trainer = hf.Recording(tmp_path, pipeline, num_train_epochs=1)
    trainer.train()

    assert len(trainer.rows) == 7 and 9 not in chain(*trainer.rows)


def test_a_pipeline_that_skips_a_spike_takes_the_seed_of_the_checkpoint(hf, tmp_path):
    first, again = (st.Pipeline(setting.counting_rows(16), 4) for _ in range(2))
    whole = hf.Recording(tmp_path, first, save_strategy="steps", save_steps=1, num_train_epochs=1)
    whole.train()
    again.skip([2])
    resumed = hf.Recording(tmp_path, again, num_train_epochs=1)
    resumed.train(str(tmp_path / "checkpoint-1"))

    assert resumed.rows == [whole.rows[1], whole.rows[3]]


def test_a_global_batch_size_sets_the_accumulation_or_contradicts_it(hf, tmp_path):
    trainer = hf.Recording(tmp_path, pipeline_of(4, global_batch_size=12), num_train_epochs=1)
    trainer.train()

    assert trainer.rows == setting.plain_run(12)
    with pytest.raises(ValueError, match="makes 3"):
        hf.Recording(tmp_path, trainer.train_dataset, gradient_accumulation_steps=2).train()
    ramp = pipeline_of(4, global_batch_size={0: 4, 2: 8}, repeat=True)
    with pytest.raises(ValueError, match="number of batches"):
        hf.Recording(tmp_path, ramp, max_steps=4).train()


@pytest.mark.parametrize("given", ["rows", "pipeline"])
def test_a_mixture_with_no_weights_is_one_pass_an_epoch_without_max_steps(hf, tmp_path, given):
    def trainer(weights=None, **options):
        rows = setting.counting_rows(22)
        mixture = st.mix({"a": rows[:11], "b": rows[11:]}, weights)
        return hf.Recording(
            tmp_path, mixture if given == "rows" else st.Pipeline(mixture, 8), **options
        )

    whole, resumed, endless = (
        trainer(save_strategy="steps", save_steps=2),
        trainer(),
        trainer(max_steps=4),
    )
    whole.train(), resumed.train(str(tmp_path / "checkpoint-2")), endless.train()

    assert sorted(chain(*whole.rows[:3])) == sorted(chain(*whole.rows[3:])) == list(range(22))
    assert resumed.rows == whole.rows[2:]
    assert [len(rows) for rows in endless.rows] == [8] * 4
    with pytest.raises(ValueError, match="max_steps"):
        trainer({"a": 1, "b": 1}).train()


def test_a_corpus_trains_and_is_evaluated_with_each_document_whole(hf, tmp_path):
    corpus, documents = setting.ragged_corpus()
    trainer = hf.Recording(tmp_path, corpus, evaluation=corpus, per_device_train_batch_size=41)
    expected = pytest.approx(loss_alone(trainer.model, documents), rel=1e-5)

    assert (
        trainer.evaluate()["eval_loss"] == trainer.predict(corpus).metrics["test_loss"] == expected
    )
    trainer.train()
    assert trainer.losses[0] == expected


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("keep_rows", [None, True, False])
def test_a_routers_loss_counts_no_padding(hf, model_inputs, attention, keep_rows):
    options = {"num_key_value_heads": 2, "output_router_logits": True}
    model, found = hf.new_model("mixtral", attn_implementation=attention, **options), []
    for width, pad_id in (24, 0), (40, 7):
        batch = one_batch(st.packed(setting.ragged_corpus()[0], width, pad_id=pad_id))
        found.append(model(**model_inputs(batch, model, keep_rows=keep_rows)).aux_loss.item())
    filler = {key: rows[-1:] for key, rows in batch.items()}
    model(**model_inputs(filler, model, keep_rows=keep_rows)).loss.backward()

    assert found[0] == pytest.approx(found[1], rel=1e-5)
    assert not any(weight.grad.any() for weight in model.parameters() if weight.grad is not None)


@pytest.mark.parametrize("glue", ["trainer", "accelerate"])
def test_a_checkpoint_of_the_last_release_resumes_onto_the_same_rows(hf, tmp_path, glue):
    saved = json.loads((setting.ROOT / "tests/integrations/released_checkpoints.json").read_text())[
        glue
    ]
    pipeline = st.Pipeline(setting.counting_rows(30), 4)
    if glue == "trainer":
        trainer = hf.Recording(tmp_path, pipeline, gradient_accumulation_steps=3)
        trainer.save_model(tmp_path / "old")
        for name, content in saved["files"].items():
            (tmp_path / "old" / name).write_text(json.dumps(content))
        trainer.train(str(tmp_path / "old"))
        rows = trainer.rows
    else:
        accelerator, rows = hf.Accelerator(cpu=True, gradient_accumulation_steps=3), [[]]
        loader = hf.prepare_pipeline(pipeline, accelerator, model := hf.new_model())
        loader.load_state_dict(saved["state"])
        for inputs in chain(loader, loader):
            with accelerator.accumulate(model):
                rows[-1] = sorted(rows[-1] + setting.numbers(inputs["input_ids"]))
            rows += [[]] * accelerator.sync_gradients
        rows.pop()

    assert rows == saved["rows_after"]


# Accelerate, in one process


def test_accelerate_starts_afresh_and_saves_only_what_reached_the_weights(hf, tmp_path):
    from accelerate import Accelerator

    from streamtok.integrations.huggingface import prepare_pipeline

    def run(num_batches, *, resume=False):
        accelerator, rows = Accelerator(cpu=True, gradient_accumulation_steps=3), []
        model = accelerator.prepare(hf.new_model())
        loader = prepare_pipeline(pipeline, accelerator, model)
        if resume:
            accelerator.load_state(tmp_path)
        for inputs in islice(loader, num_batches):
            with accelerator.accumulate(model):
                rows.append((setting.numbers(inputs["input_ids"]), accelerator.sync_gradients))
        assert prepare_pipeline(pipeline, accelerator, model) is loader
        accelerator.save_state(tmp_path)
        return rows

    pipeline = pipeline_of(12)
    whole = run(8)
    assert run(5) == whole[:5]
    assert run(5, resume=True) == whole[3:]
    assert run(2) == whole[:2]


def test_accelerate_follows_a_global_batch_size_and_saves_no_lost_batch(hf):
    from accelerate.utils import GradientAccumulationPlugin

    accelerator, model = hf.Accelerator(cpu=True), hf.new_model()
    hf.prepare_pipeline(pipeline_of(4, global_batch_size=12), accelerator, model)
    assert accelerator.gradient_accumulation_steps == 3

    across_epochs = GradientAccumulationPlugin(num_steps=3, sync_with_dataloader=False)
    accelerator = hf.Accelerator(cpu=True, gradient_accumulation_plugin=across_epochs)
    loader = hf.prepare_pipeline(pipeline_of(4, 16), accelerator, model)
    for _ in loader:
        with accelerator.accumulate(model):
            pass
    with pytest.raises(st.UsageError, match="sync_gradients"):
        loader.state_dict()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, None),
        ({"tensor_parallel": {"autotp_size": 2}}, None),
        ({"sequence_parallel_size": 2}, "sequence parallelism"),
    ],
)
def test_deepspeeds_config_is_followed_or_refused(hf, monkeypatch, config, message):
    from types import SimpleNamespace

    from accelerate import Accelerator

    from streamtok.integrations.huggingface import prepare_pipeline

    accelerator, model = Accelerator(cpu=True), hf.new_model()
    config = config | {"train_micro_batch_size_per_gpu": "auto"}
    plugin = SimpleNamespace(deepspeed_config=config)
    monkeypatch.setattr(type(accelerator.state), "deepspeed_plugin", plugin)
    monkeypatch.setattr(Accelerator, "num_processes", 4)
    monkeypatch.setattr(Accelerator, "process_index", 3)
    right, wrong = {"rank": 3, "world_size": 4}, {"rank": 1, "world_size": 2}
    if "tensor_parallel" in config:
        right, wrong = wrong, right

    for ranks in wrong, right | {"rank": 0}:
        with pytest.raises(st.UsageError, match=message or "data-parallel rank"):
            prepare_pipeline(pipeline_of(5, **ranks), accelerator, model)
    if message is None:
        prepare_pipeline(pipeline_of(5, **right), accelerator, model)
        assert config["train_micro_batch_size_per_gpu"] == 5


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


def test_an_epochs_short_step_trains_alike_on_any_number_of_processes(hf, jobs, tmp_path):
    alone = hf.Recording(tmp_path, setting.counting_rows(25), per_device_train_batch_size=18)
    alone.train()

    assert [len(rows) for rows in alone.rows] == [18, 7] * 2
    for job in jobs:
        np.testing.assert_allclose(job["uneven"][0], alone.losses, rtol=1e-3)


def test_several_processes_drop_a_short_batch_only_if_filler_would_be_learnt(jobs):
    assert jobs[0]["records"] == [["pad", "drop"]] * 2


def test_the_evaluation_loss_is_the_same_on_any_number_of_processes(hf, jobs):
    expected = loss_alone(hf.new_model(), setting.ragged_corpus()[1])

    losses = [loss for job in jobs for loss in (*job["loss True"], *job["loss False"])]
    assert losses == pytest.approx([expected] * 10, rel=1e-5)


def test_the_evaluation_loss_is_the_same_under_tensor_and_context_parallelism(hf, jobs):
    expected = loss_alone(hf.new_model(), setting.ragged_corpus()[1])

    losses = [loss for job in jobs for both in job["peers"] for loss in both]
    assert losses == pytest.approx([expected] * 10, rel=1e-5)


def test_filler_is_not_scored_when_several_processes_evaluate_a_regression(hf, jobs):
    model, rows = hf.regression()
    expected = model(**st.Pipeline(rows, 5).peek()).loss.item()

    losses = [loss for job in jobs for loss in job["regression"]]
    assert losses == pytest.approx([expected] * 5, rel=1e-5)


@pytest.mark.parametrize("way", ["predicted", "gathered", "objects"])
def test_every_process_gets_one_result_a_row_in_order(jobs, way):
    assert [rows for job in jobs for rows in job[way]] == [list(range(13))] * 5


def test_a_pipeline_that_the_processes_cannot_share_is_refused(jobs):
    unsharded, uneven = jobs[0]["refusals"][1]

    assert "rank 0 of 1" in unsharded and 'last_batch="pad"' in uneven


def test_accelerate_steps_at_an_epochs_end_and_resumes_on_another_world_size(jobs):
    two, three = jobs
    before, after = setting.joined(two["accelerate"])[:5], setting.joined(three["accelerate"])

    assert two["stepped"] == [[1, 2, 3]] * 2
    assert sorted(chain(*before, *after)) == sorted(chain(*setting.plain_run(8)[:11]))
