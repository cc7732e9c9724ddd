"""The iterators, beside megatron-core's own datasets and in its process groups."""

import importlib.util
import json
import shutil
import sys
from collections import Counter
from itertools import chain, islice, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import streamtok as st
from tests.integrations import setting

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
]


@pytest.fixture(scope="module")
def job():
    from tests.integrations import megatron_job

    return megatron_job


@pytest.fixture(scope="module")
def folder(job, tmp_path_factory):
    """Two corpora from Megatron's own writer. Apart from the ends, each token is there once."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    folder, random = tmp_path_factory.mktemp("megatron"), np.random.default_rng(0)
    for name, first in ("web", 1000), ("code", 5000):
        builder = IndexedDatasetBuilder(str(folder / f"{name}.bin"), np.uint16)
        for number, length in enumerate(random.integers(2, 9, 47)):
            tokens = [*range(first + 10 * number, first + 10 * number + length), 1]
            builder.add_document(torch.tensor(tokens), [len(tokens)])
        builder.finalize(str(folder / f"{name}.idx"))
    return folder


@pytest.fixture
def splits(job, folder, monkeypatch):
    monkeypatch.setattr(job.parallel_state, "_MPU_DATA_PARALLEL_RANK", 0)
    monkeypatch.setattr(job.parallel_state, "_MPU_DATA_PARALLEL_WORLD_SIZE", 1)
    return lambda **changes: job.iterators(job.arguments(folder, **changes), job.TOKENIZER)


def tokens_of(batches, count):
    return torch.cat([batch["tokens"] for batch in islice(batches, count)])


def test_a_restart_on_tensor_parallel_peers_goes_on_with_the_same_rows(folder):
    ranks = setting.launch("megatron_job", folder, 2)

    for split, done in ("train", 7), ("valid", 2):
        first, second = ranks[f"{split} again"]
        assert first == second
        assert list(map(sorted, first)) == setting.joined(ranks[split])[done:]
    rows = Counter(chain(*setting.joined(ranks["train"])[:10]))
    assert all(count == 1 for token, count in rows.items() if token != 1)


def test_each_split_has_the_documents_that_megatron_gives_it(job, folder, splits):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    class Split(GPTDataset):
        def _build_document_sample_shuffle_indices(self):
            return None, np.zeros(2), None  # Its shuffles are not needed.

    path = str(folder / "web")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=1,
        blend=([path], None),
        split="8,1,1",
        tokenizer=type("Tokenizer", (), {"vocab_size": 6000, **vars(job.TOKENIZER)}),
        **dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False),
    )
    theirs = BlendedMegatronDatasetBuilder(Split, [None] * 3, lambda: True, config).build()

    for dataset, ours in zip(theirs, splits(data_path=[path], seq_length=1), strict=True):
        expected = {
            token for number in dataset.indices for token in dataset.dataset[number].tolist()
        }
        assert set(tokens_of(ours, 150).flatten().tolist()) == expected


def test_masks_and_positions_are_megatrons(job, splits):
    from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids

    names = "reset_position_ids", "reset_attention_mask", "eod_mask_loss"
    for flags in product([False, True], repeat=3):
        options = dict(zip(names, flags, strict=True))
        batch = next(splits(seq_length=16, create_attention_mask_in_dataloader=True, **options)[0])
        assert batch["labels"][:, :-1].equal(batch["tokens"][:, 1:])
        for row, tokens in enumerate(batch["tokens"]):
            expected = _get_ltor_masks_and_position_ids(tokens, 1, *flags, True)
            found = [batch[key][row] for key in ("attention_mask", "loss_mask", "position_ids")]
            torch.testing.assert_close(found, list(expected))


def test_a_pad_token_is_not_learnt_unless_it_also_ends_documents(job, splits, monkeypatch):
    monkeypatch.setattr(job.TOKENIZER, "pad", 1)
    assert next(splits(seq_length=16)[0])["loss_mask"].all()

    batch = next(splits(seq_length=16, allow_ambiguous_pad_tokens=True)[0])
    assert batch["loss_mask"].bool().equal(batch["labels"] != 0) and not batch["loss_mask"].all()


def test_the_blend_follows_its_weights_wherever_it_is_written_and_stored(folder, splits, tmp_path):
    shutil.copytree(folder, tmp_path / "moved")
    words = f"3 {tmp_path}/moved/web\n1 {tmp_path}/moved/code"
    (tmp_path / "blend").write_text(words)
    (tmp_path / "splits").write_text(json.dumps({"train": words, "valid": None, "test": None}))

    rows = tokens_of(splits()[0], 100)
    whole, valid, test = splits(data_path=None, per_split_data_args_path=tmp_path / "splits")

    assert (rows.amax(1) >= 5000).sum() == 50
    assert rows.equal(tokens_of(splits(data_path=None, data_args_path=tmp_path / "blend")[0], 100))
    assert (valid, test) == (None, None)
    assert tokens_of(whole, 100).equal(tokens_of(splits(split="1,0,0")[0], 100))


@pytest.mark.parametrize(
    "option",
    [
        {"dataloader_type": "single"},
        {"sft": True},
        {"split": None},
        {"dataloader_inter_document_masking": True},
        {"dynamic_context_parallel": True},
        {"use_varlen_dataset": True},
        {"sequence_packing_scheduler": "dp_balanced"},
    ],
)
def test_what_the_iterators_cannot_do_is_refused(splits, option):
    with pytest.raises(ValueError, match="--" + next(iter(option)).replace("_", "-")):
        splits(**option)


def test_documents_end_at_the_token_of_cores_tokenizer_unless_the_legacy_one_is_asked_for(
    job, folder, splits, monkeypatch
):
    pytest.importorskip("megatron.core.tokenizers.text.utils.build_tokenizer")
    legacy = SimpleNamespace(eod=1000)
    monkeypatch.setitem(
        sys.modules, "megatron.training", SimpleNamespace(get_tokenizer=lambda: legacy)
    )
    # The last id of this tokenizer ends documents.
    flags = {"tokenizer_type": "NullTokenizer", "vocab_size": 1, "tokenizer_metadata": None}

    for is_legacy, eod in (False, 1), (True, 1000):
        args = job.arguments(folder, legacy_tokenizer=is_legacy, eod_mask_loss=True, **flags)
        batches = islice(job.iterators(args)[0], 60)
        assert {t for b in batches for t in b["tokens"][b["loss_mask"] == 0].tolist()} == {eod}


def test_the_causal_mask_is_built_once(splits):
    first, second = islice(splits(create_attention_mask_in_dataloader=True)[0], 2)
    assert first["attention_mask"] is second["attention_mask"]


def test_a_member_too_short_to_evaluate_on_is_left_out_with_a_warning(folder, splits, caplog):
    st.write(folder / "short", [[9000 + number, 1] for number in range(20)], dtype="uint16")
    short = str(folder / "short")

    train, valid, test = splits(data_path=[str(folder / "web"), short], eval_iters=1)

    assert tokens_of(train, 50).max() >= 9000
    assert tokens_of(valid, 50).max() < 9000 and tokens_of(test, 50).max() < 9000
    assert f"{short} is left out of the test split" in caplog.text
    assert splits(data_path=[short], eval_iters=0)[1:] == [None, None]
    with pytest.raises(st.DataError, match="--eval-iters 0"):
        splits(data_path=[short], eval_iters=1)


def resuming(job, folder, monkeypatch, **changes):
    """Start a job, and return the arguments that load a checkpoint of it."""
    saved = job.arguments(folder, **changes)
    job.iterators(saved, job.TOKENIZER)
    loader = SimpleNamespace(load_args_from_checkpoint=lambda args: (args, saved))
    monkeypatch.setitem(sys.modules, "megatron.training.checkpointing", loader)
    return {"load": "checkpoints", "consumed_train_samples": 8}


def test_a_checkpoint_of_other_data_is_refused(job, folder, splits, monkeypatch, tmp_path):
    loading = resuming(job, folder, monkeypatch)
    shutil.copytree(folder, tmp_path / "moved")
    web, code = str(tmp_path / "moved/web"), str(tmp_path / "moved/code")

    resumed = splits(data_path=["0.75", web, "0.25", code], **loading)[0]
    assert tokens_of(resumed, 9).equal(tokens_of(splits()[0], 13)[8:])
    for change in (
        {"data_path": ["1", web, "1", code]},
        {"data_path": ["3", code, "1", web]},
        {"data_path": [web]},
        {"split": "7,2,1"},
        {"seed": 1},
        {"seq_length": 8},
    ):
        with pytest.raises(st.CheckpointError, match="first_sample=8"):
            splits(**change, **loading)


def test_pretrain_resumes_on_fewer_ranks_and_only_on_its_own_data(folder, splits, recipe, tmp_path):
    pytest.importorskip("megatron.training.state", reason="needs megatron-core 0.21")
    blend = f"--split 8,1,1 --data-path 3 {folder}/web 1 {folder}/code --load {tmp_path}/saved"
    other = blend.replace("path 3", "path 1")
    path = recipe()
    by_recipe = f"--train-data-path {path} --load {tmp_path}/recipe"

    two = pretrain(
        tmp_path,
        2,
        first={"flags": f"{blend} --train-iters 2 --save {tmp_path}/saved"},
        recipe={"flags": f"{by_recipe} --train-iters 2 --save {tmp_path}/recipe"},
    )
    one = pretrain(
        tmp_path,
        1,
        same={"flags": f"{blend} --train-iters 4"},
        other={"flags": f"{other} --train-iters 4"},
        meant={"flags": f"{other} --train-iters 4", "first_sample": 8},
        recipe={"flags": f"{by_recipe} --train-iters 5"},
    )

    train, valid, _ = (tokens_of(split, 16).tolist() for split in splits(micro_batch_size=1))
    assert sorted(two["first"]["train"]) == sorted(train[:8])
    assert one["same"]["train"] == train[8:]
    assert one["same"]["valid"][:4] == valid[4:8]
    assert "from another run" in one["other"]["refusal"] and not one["other"]["train"]
    even = splits(micro_batch_size=1, data_path=["1", f"{folder}/web", "1", f"{folder}/code"])
    assert one["meant"]["train"] == tokens_of(even[0], 8).tolist()
    rows = [batch["inputs"][0].tolist() for batch in planned(path, 1, 4)]
    assert sorted(two["recipe"]["train"]) == sorted(rows[:8])
    assert one["recipe"]["train"] == rows[8:20]


@pytest.fixture
def recipe(folder, tmp_path):
    def write(**changes):
        sources = {"web": {"path": f"{folder}/web", "mute": [0, 1, 2], "val": f"{folder}/code"}}
        sources["code"] = {"path": f"{folder}/code", "val": False}
        phases = [{"tokens": 64, "weights": {"web": 1}}, {"tokens": 192}]
        keys = {"seq_len": 4, "sources": sources, "phases": phases, "skip": [[1, 2]]}
        path = tmp_path / f"{len([*tmp_path.glob('*.yaml')])}.yaml"
        path.write_text(json.dumps(keys | changes))
        return str(path)

    return write


def planned(path, batch_size=2, step_rows=8):
    return [*st.Pipeline.from_recipe(path, batch_size, global_batch_size=step_rows)]


def test_unmuting_is_refused_unless_it_is_meant(job, folder, splits, recipe, monkeypatch):
    loading = resuming(job, folder, monkeypatch, data_path=[recipe()])
    sources = {name: {"path": f"{folder}/{name}", "val": False} for name in ("web", "code")}
    unmuted = {"data_path": [recipe(sources=sources)], "valid_data_path": [f"{folder}/code"]}

    with pytest.raises(st.CheckpointError, match="forget_muted"):
        splits(**unmuted, **loading)
    arguments = job.arguments(folder, **unmuted, **loading)
    train = job.iterators(arguments, job.TOKENIZER, forget_muted=True)[0]
    assert next(train)["loss_mask"].all()


@pytest.mark.parametrize("consumed", [0, 8, 16, 48])
def test_a_recipe_goes_on_from_megatrons_count_to_its_end(splits, recipe, consumed):
    path = recipe()
    train, valid, test = splits(data_path=[path], consumed_train_samples=consumed, eval_iters=1)

    for expected in planned(path)[consumed // 2 :]:
        batch = next(train)
        assert batch["tokens"].equal(expected["inputs"])
        assert batch["loss_mask"].bool().equal(expected["loss_mask"])
    assert next(train, None) is None
    assert tokens_of(valid, 20).amax(1).min() >= 5000 and test is None


def test_only_the_future_of_a_recipe_may_be_edited(job, folder, splits, recipe, monkeypatch):
    loading = resuming(job, folder, monkeypatch, data_path=[recipe()])
    loading["consumed_train_samples"] = 16
    later = recipe(skip=[[1, 2], [3, 5]])

    assert next(splits(data_path=[later], **loading)[0])["tokens"].equal(
        planned(later)[8]["inputs"]
    )
    for key, value in ("skip", []), ("seed", 1), ("phases", [{"tokens": 256}]):
        with pytest.raises(st.CheckpointError, match=key):
            splits(data_path=[recipe(**{key: value})], **loading)


def test_a_recipe_must_agree_with_megatrons_sizes(splits, recipe):
    with pytest.raises(ValueError, match="seq_len is 8"):
        splits(data_path=[recipe(seq_len=8)])
    with pytest.raises(ValueError, match="global_batch_size must be the trainer's, 8"):
        splits(data_path=[recipe(global_batch_size=4)])
    with pytest.raises(ValueError, match="skip counts steps"):
        splits(data_path=[recipe()], rampup_batch_size=[2, 2, 8])


@pytest.mark.parametrize("rows", ["packed", "documents", "masked_windows"])
def test_a_recipes_documents_are_kept_apart_in_rows_of_full_width(splits, recipe, rows, caplog):
    path = recipe(rows=rows, seq_len=16, skip=[])
    flags = ["reset_attention_mask", "reset_position_ids", "create_attention_mask_in_dataloader"]

    batch = next(splits(data_path=[path], seq_length=16, **dict.fromkeys(flags, True))[0])

    assert batch["tokens"].shape == (2, 16) and not caplog.text
    document, is_real = batch["tokens"] // 10, batch["tokens"] >= 1000
    sees = (document[:, :, None] == document[:, None, :]).tril()
    assert (~batch["attention_mask"][:, 0])[is_real].equal(sees[is_real])
    assert batch["position_ids"][is_real].equal(sees.sum(-1)[is_real] - 1)
    assert not batch["loss_mask"][~is_real].any()
    splits(data_path=[path], seq_length=16)
    assert "--reset-attention-mask" in caplog.text or rows == "documents"


def pretrain(folder, world_size, **jobs):
    """Run each job in turn, and return its rows over all ranks."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    return {
        name: ranks[0] | {"train": [row for rank in ranks for row in rank["train"]]}
        for name, ranks in setting.launch("pretrain_job", folder, world_size).items()
    }
