"""The real TRL, with tiny models. Its own trainers on its own datasets are the reference."""

import dataclasses
import logging
import pickle
import re

import numpy as np
import pytest
import torch

import streamtok as st
from tests.integrations import setting

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job():
    pytest.importorskip("trl")
    from tests.integrations import trl_job

    return trl_job


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_losses_are_trls_own(job, tmp_path, kind, lora):
    dataset = job.datasets.Dataset.from_list(job.examples(kind))
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 10}
    options = {"train_sampling_strategy": "sequential", "pad_to_multiple_of": None, **sizes}
    pipeline = st.Pipeline(job.rows_of(kind, tmp_path / "rows"), 4, shuffle=False, last_batch="pad")
    trainers = []
    for data, arguments in (dataset, options), (pipeline, {}):
        trainers.append(job.new_trainer(kind, tmp_path, data, lora=lora, **arguments))
        for module in trainers[-1].model.modules():
            module.p = 0.0  # Dropout depends on how wide the batch is padded.
        trainers[-1].train()
        trainers[-1].evaluate()

    theirs, ours = trainers
    assert len(set(job.logged(theirs))) == 6
    for key in "loss", "eval_loss", "mean_token_accuracy", "rewards/margins":
        assert job.logged(ours, key) == pytest.approx(job.logged(theirs, key), abs=1e-4)


def both_trainers(job, folder, kind, records, family="llama", **options):
    """Plain TRL on the records, and our trainer on their corpus, with the same arguments."""
    options |= {"assistant_only_loss": True} if kind == "sft" else {}
    columns = {"keep": ["margin"]} if "margin" in records[0] else {}
    corpus = job.corpus_of(records, folder / "corpus", **columns)
    return [
        job.new_trainer(kind, folder, data, model=job.model_for(kind, family), **options)
        for data in (job.datasets.Dataset.from_list(records), corpus)
    ]


def assert_logs_equal(job, theirs, ours):
    theirs.train(), ours.train()
    assert len(job.logged(theirs)) > 1
    for key in "loss", "grad_norm", "aux_loss", "num_tokens", "epoch":
        expected, found = job.logged(theirs, key), job.logged(ours, key)
        assert found == pytest.approx(expected, abs=1e-4), key


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("kind", ["sft", "dpo", "reward"])
def test_with_one_batch_an_epoch_a_corpus_has_trls_loss_and_gradient(job, tmp_path, kind, family):
    records, options = job.chats(kind), {"per_device_train_batch_size": 16, "learning_rate": 1e-3}

    assert_logs_equal(job, *both_trainers(job, tmp_path, kind, records, family, **options))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("kind", ["sft", "dpo", "reward"])
def test_a_corpus_takes_trls_steps_and_gives_each_example_once(job, tmp_path, kind, family):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainers = both_trainers(job, tmp_path, kind, job.chats(kind, 11), family, **options)
    ours, seen = trainers[1], []
    convert = ours._arguments

    def noting(batch, **options):
        seen.extend(batch["inputs"].flatten(1)[:, :5].tolist())
        return convert(batch, **options)

    ours._arguments = noting
    for trainer in trainers:
        trainer.train()

    assert [trainer.state.global_step for trainer in trainers] == [6, 6]
    assert len(seen) == 22 and len(set(map(tuple, seen[:11]))) == 11
    assert sorted(seen[:11]) == sorted(seen[11:]) and seen[:11] != seen[11:]
    assert len({job.logged(trainer, "num_tokens")[-1] for trainer in trainers}) == 1


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("kind", ["sft", "dpo", "reward"])
def test_balanced_steps_have_the_gradient_of_trls_own(job, tmp_path, kind, drops):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    options |= {"train_sampling_strategy": "sequential", "dataloader_drop_last": drops}
    theirs, ours = both_trainers(
        job, tmp_path, kind, job.chats(kind, 11), learning_rate=1e-3, **options
    )

    assert_logs_equal(job, theirs, ours)
    assert ours.train_dataset._run.balance


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_dataset_of_trls_beside_a_corpus_is_scored_on_its_answers(job, tmp_path, is_chat):
    records = job.chats("sft") if is_chat else job.examples("sft")
    dataset = job.datasets.Dataset.from_list(records)
    options = {"assistant_only_loss": is_chat, "per_device_eval_batch_size": 10}
    theirs = job.new_trainer("sft", tmp_path, dataset, **options)
    corpus = job.corpus_of(records, tmp_path / "corpus")
    ours = job.new_trainer("sft", tmp_path, corpus, evaluation=dataset, **options)

    found = [ours.evaluate(given)["eval_loss"] for given in (None, dataset, corpus)]

    assert found == pytest.approx([theirs.evaluate()["eval_loss"]] * 3, abs=1e-4)


def test_steps_are_not_balanced_where_the_gradient_goes_by_batch(job, tmp_path):
    for kind, family, options in ("sft", "qwen3_moe", {}), ("dpo", "llama", {"loss_type": "aot"}):
        corpus, model = job.corpus_of(job.chats(kind), tmp_path / kind), job.model_for(kind, family)
        options |= {"gradient_accumulation_steps": 2}
        trainer = job.new_trainer(kind, tmp_path, corpus, model=model, **options)

        assert not trainer.train_dataset._run.balance


@pytest.mark.parametrize(("kind", "max_length"), [("sft", 8), ("dpo", 9), ("reward", 13)])
def test_a_max_length_that_was_set_cuts_as_in_trl_and_says_so(
    job, tmp_path, caplog, kind, max_length
):
    options = {"max_length": max_length, "per_device_train_batch_size": 16, "learning_rate": 1e-3}
    with caplog.at_level(logging.WARNING, "streamtok"):
        theirs, ours = both_trainers(job, tmp_path, kind, job.chats(kind), **options)

    assert re.search(r"losing [1-9]\d* tokens", caplog.text)
    assert len(ours.train_dataset.rows) == len(theirs.train_dataset) < 10
    assert_logs_equal(job, theirs, ours)


def test_a_conversation_over_the_default_max_length_is_an_error(job, tmp_path):
    records = job.chats("sft")
    records[0]["messages"][1]["content"] = "w9 " * 1100
    corpus = job.corpus_of(records, tmp_path / "corpus")

    with pytest.raises(st.DataError, match="1 of 10 conversations"):
        job.new_trainer("sft", tmp_path, corpus)
    for max_length, cut in (1024, 1), (None, 0):
        rows = job.new_trainer("sft", tmp_path, corpus, max_length=max_length).train_dataset.rows
        assert (len(rows), rows.counts.truncated) == (10, cut)


def test_a_default_max_length_never_passes_for_one_that_was_set(job, tmp_path):
    from streamtok.integrations.huggingface.rows import sets_max_length

    def parsed(*words):
        parser = job.transformers.HfArgumentParser(job.trl.SFTConfig)
        return parser.parse_args_into_dataclasses(["--use_cpu", "--bf16=false", *words])[0]

    default, written, other = parsed(), parsed("--max_length=1024"), parsed("--max_length=512")

    for copy, expected in [
        (lambda config: config, [False, True, True]),
        (lambda config: dataclasses.replace(config, seed=1), [False, True, True]),
        (lambda config: pickle.loads(pickle.dumps(config)), [False, False, True]),
    ]:
        assert [sets_max_length(copy(config)) for config in (default, written, other)] == expected


def test_a_corpus_follows_trls_other_options_or_names_them(job, tmp_path, caplog):
    corpus = job.corpus_of(job.examples("sft"), tmp_path / "corpus")

    with pytest.raises(ValueError, match=r"st\.windows"):
        job.new_trainer("sft", tmp_path, corpus, packing=True, packing_strategy="wrapped")
    with pytest.raises(ValueError, match="truncation_mode"):
        job.new_trainer("sft", tmp_path, corpus, truncation_mode="keep_end")
    for data in corpus, st.documents(corpus, 24):
        with pytest.raises(ValueError, match="eos_token"):
            job.new_trainer("sft", tmp_path, data, eos_token="<pad>")
        job.new_trainer("sft", tmp_path, data, eos_token="<end>")
    for name, value in [
        ("pad_to_multiple_of", 8),
        ("dataset_text_field", "body"),
        ("shuffle_dataset", True),
    ]:
        assert name not in caplog.text
        job.new_trainer("sft", tmp_path, corpus, **{name: value})
        assert f"{name} is not applied" in caplog.text


@pytest.mark.parametrize("view", [st.documents, st.packed])
def test_a_stored_column_never_replaces_the_models_labels(job, tmp_path, view):
    from streamtok.integrations.huggingface import model_inputs

    records = [chat | {"labels": 1, "score": 2} for chat in job.chats("sft")]
    corpus = job.corpus_of(records, tmp_path / "corpus", keep=["labels", "score"])
    rows = view(corpus, 24, columns=["labels"])

    with pytest.raises(ValueError, match="'labels' would replace"):
        job.new_trainer("sft", tmp_path, rows).train()
    with pytest.raises(ValueError, match="'labels' would replace"):
        model_inputs(st.Pipeline(rows, 2).peek(), job.new_model())
    job.new_trainer("sft", tmp_path, view(corpus, 24, columns=["score"]), max_steps=1).train()


@pytest.mark.parametrize("size", [1, 4])
def test_a_corpus_resumed_at_another_batch_size_gives_each_example_once(job, tmp_path, size):
    corpus, seen = job.corpus_of(job.chats("sft", 11), tmp_path / "corpus"), []
    options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}

    def train(checkpoint, **more):
        trainer = job.new_trainer("sft", tmp_path, corpus, **options, **more)
        convert = trainer._arguments

        def noting(batch, **options):
            seen.extend(map(tuple, batch["inputs"][:, :5].tolist()))
            return convert(batch, **options)

        trainer._arguments = noting
        trainer.train(checkpoint)
        return trainer.train_dataset.batch_size

    train(None, per_device_train_batch_size=2)
    del seen[4:]  # What the first checkpoint has been trained on.

    assert train(str(tmp_path / "checkpoint-1"), per_device_train_batch_size=size, seed=5) == size
    assert len(set(seen[:11])) == 11 and sorted(seen[:11]) == sorted(seen[11:])


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_packing_changes_neither_the_loss_nor_the_count_of_tokens(job, tmp_path, family):
    options = {"per_device_train_batch_size": 16, "max_length": 40, "router_aux_loss_coef": 0.0}
    theirs, padded = both_trainers(job, tmp_path, "sft", job.chats("sft"), family, **options)
    corpus, model = padded.train_dataset.rows.corpus, job.model_for("sft", family)
    ours = job.new_trainer("sft", tmp_path, corpus, model=model, packing=True, **options)

    assert len(ours.train_dataset.rows) < 5
    assert_logs_equal(job, theirs, ours)


def test_a_reward_model_takes_stored_margins_and_predicts_both_sides(job, tmp_path):
    records = [pair | {"margin": n / 4} for n, pair in enumerate(job.chats("reward"))]
    sizes = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 16}
    theirs, ours = both_trainers(job, tmp_path, "reward", records, learning_rate=1e-3, **sizes)

    assert_logs_equal(job, theirs, ours)
    expected = pytest.approx(theirs.evaluate()["eval_loss"], abs=1e-4)
    chosen, rejected = ours.predict(ours.train_dataset.rows).predictions
    assert ours.evaluate()["eval_loss"] == expected
    assert np.logaddexp(0, (rejected - chosen)[:, 0] + np.arange(10) / 4).mean() == expected
    with pytest.raises(ValueError, match=r'columns=\["margin"\]'):
        ours.evaluate(st.pairs(ours.train_dataset.rows.corpus, 24))


def test_the_saved_model_has_the_template_of_its_data_and_stops_at_its_end(job, tmp_path):
    template = job.TEMPLATE.replace("w2", "w5").replace(" w4 ", " ").replace("<end>", "<pad>")
    (file := tmp_path / "template.jinja").write_text(template)
    corpus = job.corpus_of(job.chats("sft"), tmp_path / "corpus", chat_template=file)
    trainer = job.new_trainer("sft", tmp_path, corpus, max_steps=1)
    trainer.train(), trainer.save_model(tmp_path / "tuned")

    assert (
        job.transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").chat_template == template
    )
    assert 0 in job.transformers.GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id


def test_packed_rows_have_the_loss_of_trls_padded_ones(job, tmp_path):
    dataset = job.datasets.Dataset.from_list(job.examples("sft"))
    theirs = job.new_trainer("sft", tmp_path, dataset, per_device_train_batch_size=10)
    rows = job.rows_of("sft", tmp_path / "rows", view=st.packed)
    pipeline = st.Pipeline(rows, 2, last_batch="pad")
    model = job.new_model(max_position_embeddings=24)
    options = {"gradient_accumulation_steps": len(pipeline), "completion_only_loss": True}
    ours = job.new_trainer("sft", tmp_path, pipeline, model=model, **options)

    theirs.train(), ours.train()

    assert len(rows) < 5
    assert job.logged(ours) == pytest.approx(job.logged(theirs), abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"lora": True}, {"loss_type": "dft"}, {"label_smoothing_factor": 0.1}], ids=str
)
def test_attending_by_document_changes_no_loss_or_metric(job, tmp_path, options):
    rows = job.rows_of("sft", tmp_path / "rows", view=st.packed)
    trainers = []
    for attention in "eager", "sdpa":
        model = job.new_model(attn_implementation=attention)
        trainer = job.new_trainer("sft", tmp_path, st.Pipeline(rows, 2), model=model, **options)
        for module in trainer.model.modules():
            module.p = 0.0
        with setting.attention_calls() as calls:
            trainer.train(), trainer.evaluate()
        trainers.append(trainer)

    masked, by_document = trainers
    assert not any(has_mask for _, has_mask in calls[-20:])
    for key in "loss", "grad_norm", "eval_loss", "mean_token_accuracy", "entropy":
        assert job.logged(by_document, key) == pytest.approx(job.logged(masked, key), rel=1e-3)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_resumed_run_with_lora_equals_an_unbroken_one(job, tmp_path, kind):
    rows = job.rows_of(kind, tmp_path / "rows")
    options = {"lora": True, "eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 2}
    whole = job.new_trainer(kind, tmp_path, st.Pipeline(rows, 3), **options)
    whole.train()
    resumed = job.new_trainer(kind, tmp_path, st.Pipeline(rows, 3), **options)
    resumed.train(str(tmp_path / "checkpoint-2"))

    assert resumed.train_dataset.stats().batches == 6
    for key in "loss", "eval_loss":
        assert job.logged(resumed, key) == job.logged(whole, key)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_pairs_train_and_evaluate_alike_on_two_processes(job, tmp_path):
    ranks = setting.launch("trl_job", tmp_path, 2)
    alone = job.five_pairs(tmp_path, 4)

    rejected = [job.new_tokenizer().encode(pair["rejected"]) for pair in job.examples("dpo", 5)]
    assert ranks.pop("answers") == [[[*ids, 1] for ids in rejected]] * 2
    for key, (found, _) in ranks.items():
        assert found == pytest.approx(alone[key], rel=1e-3, abs=1e-4), key


def test_options_that_ask_for_other_data_are_refused(job, tmp_path):
    masked = st.Pipeline(job.rows_of("sft", tmp_path / "rows"), 2)
    plain = st.Pipeline(setting.counting_rows(), 2)

    for pipeline, name, value in [
        (masked, "packing", True),
        (masked, "max_length", 8),
        (masked, "completion_only_loss", False),
        (plain, "assistant_only_loss", True),
    ]:
        with pytest.raises(ValueError, match=name):
            job.new_trainer("sft", tmp_path, pipeline, **{name: value})
    job.new_trainer("sft", tmp_path, plain, max_length=8, max_steps=1).train()
    job.new_trainer("sft", tmp_path, masked, assistant_only_loss=True, max_steps=1).train()


def test_a_corpus_that_teaches_prompts_goes_only_with_options_that_do(job, tmp_path):
    corpus = job.corpus_of(job.examples("sft"), tmp_path / "corpus", train_on="all")
    dataset = job.datasets.Dataset.from_list(job.examples("sft"))
    options = {"completion_only_loss": False, "per_device_train_batch_size": 16}

    with pytest.raises(ValueError, match="No mask hides the prompts"):
        job.new_trainer("sft", tmp_path, corpus, completion_only_loss=True)
    theirs, ours = (job.new_trainer("sft", tmp_path, data, **options) for data in (dataset, corpus))
    assert_logs_equal(job, theirs, ours)


def test_rows_of_the_wrong_kind_or_tokenizer_are_refused(job, tmp_path):
    rows = {kind: job.rows_of(kind, tmp_path / kind) for kind in ("sft", "dpo")}

    for kind, other, message in ("sft", "dpo", "DPOTrainer"), ("dpo", "sft", r"st\.pairs"):
        with pytest.raises(ValueError, match=message):
            job.new_trainer(kind, tmp_path, st.Pipeline(rows[other], 2)).train()
    trainer = job.new_trainer("sft", tmp_path, st.Pipeline(rows["sft"], 2))
    trainer.processing_class = job.new_tokenizer("other")
    with pytest.raises(st.DataError, match="ids mean different things"):
        trainer.train()
    st.tokenize(job.examples("sft"), tmp_path / "other", tokenizer=job.new_tokenizer("other"))
    trainer = job.new_trainer("sft", tmp_path, st.Pipeline(rows["sft"], 2))
    trainer.eval_dataset = st.open_corpus(tmp_path / "other")
    with pytest.raises(st.DataError, match="ids mean different things"):
        trainer.train()


def test_the_manual_and_the_readmes_ten_lines_fine_tune_a_model(job, tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    blocks, readme = (
        re.findall(r"```python\n(.*?)```", (setting.ROOT / page).read_text(), re.DOTALL)
        for page in ("docs/fine-tuning.md", "README.md")
    )
    (ten_lines,) = {code for code in blocks + readme if name in code and "SFTTrainer(" in code}
    tokenizer = job.new_tokenizer()  # Tests reach no Hub.
    tokenizer.add_tokens(["user", "assistant", *"0123456789"])
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end>{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tiny = job.new_model(vocab_size=len(tokenizer), eos_token_id=2)  # Not the tokenizer's.
    tiny.save_pretrained(tmp_path / "tiny"), tokenizer.save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)

    with setting.attention_calls() as calls:
        exec("\n".join(blocks[:2]).replace(name, "tiny"), names := {})
    exec("\n".join(blocks[2:]), names)

    assert blocks[1] == ten_lines
    lengths = sorted(st.open_corpus("chats").document_lengths() - 1)
    assert sorted(length for length, has_mask in calls[-8:] if not has_mask) == lengths
    tuned = job.transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert len(ten_lines.splitlines()) <= 10
    assert not tuned.lm_head.weight.equal(tiny.lm_head.weight)
    assert tokenizer.eos_token_id in tuned.generation_config.eos_token_id
    assert 0 < st.open_corpus("split", split="val").num_documents < 8
    # The loop's last batch has the loss that its documents have when the model sees each alone.
    batch, network = names["batch"], names["network"]
    alone = [
        network(batch["inputs"][batch["segment_ids"] == segment][None]).logits[0]
        for segment in range(1, batch["segment_ids"].max() + 1)
    ]
    assert len(alone) == 8
    torch.testing.assert_close(names["logits"][batch["segment_ids"] > 0], torch.cat(alone))
    assert (tmp_path / "aligned/checkpoint-1/adapter_model.safetensors").is_file()
