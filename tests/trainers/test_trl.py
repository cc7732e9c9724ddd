"""The real TRL, with tiny models. Its own trainers on its own datasets are the reference."""

import re

import pytest
import torch

import streamtok as st
from tests.trainers import setting

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job():
    pytest.importorskip("trl")
    from tests.trainers import trl_job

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

    assert resumed.train_dataset.stats().batches == 4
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


def test_rows_of_the_wrong_kind_or_tokenizer_are_refused(job, tmp_path):
    rows = {kind: job.rows_of(kind, tmp_path / kind) for kind in ("sft", "dpo")}

    for kind, other, message in ("sft", "dpo", "DPOTrainer"), ("dpo", "sft", r"st\.pairs"):
        with pytest.raises(ValueError, match=message):
            job.new_trainer(kind, tmp_path, st.Pipeline(rows[other], 2)).train()
    with pytest.raises(TypeError, match="takes a Pipeline"):
        job.new_trainer("sft", tmp_path, rows["sft"])
    trainer = job.new_trainer("sft", tmp_path, st.Pipeline(rows["sft"], 2))
    trainer.processing_class = job.new_tokenizer("other")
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
    assert (tmp_path / "aligned/checkpoint-1/adapter_model.safetensors").is_file()
