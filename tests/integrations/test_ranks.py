"""How a pipeline meets launchers, data loaders and checkpoints, within one process."""

import subprocess
import sys

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader, IterableDataset

import streamtok as st
from tests.integrations import setting


class Wrapped(IterableDataset):
    def __init__(self):
        self.pipeline = st.Pipeline(setting.counting_rows(), 12)

    def __iter__(self):
        return iter(self.pipeline)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}, (2, 4)),
        ({"WORLD_SIZE": "4", "NODE_RANK": "0", "LOCAL_RANK": "3"}, (3, 4)),
        ({"WORLD_SIZE": "4", "NODE_RANK": "1", "LOCAL_RANK": "1"}, None),
        ({"WORLD_SIZE": "4"}, None),
        ({"RANK": "1"}, None),
    ],
)
def test_a_launchers_environment_gives_the_true_rank_or_an_error(
    monkeypatch, environment, expected
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if expected is None:
        with pytest.raises(ValueError, match="init_process_group"):
            st.Pipeline(setting.counting_rows(), 2)
    else:
        pipeline = st.Pipeline(setting.counting_rows(), 2)
        assert (pipeline.rank, pipeline.world_size) == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_dataloader_workers_are_refused_rather_than_each_given_every_row():
    with pytest.raises(st.UsageError, match="num_workers=0"):
        list(DataLoader(Wrapped(), batch_size=None, num_workers=2))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_so_are_workers_that_inherit_an_iterator():
    dataset = Wrapped()
    dataset.pipeline = iter(dataset.pipeline)
    with pytest.raises(st.UsageError, match="num_workers=0"):
        list(DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork"))


def test_a_dataloader_without_workers_passes_the_batches_on():
    batches = DataLoader(Wrapped(), batch_size=None)

    assert [setting.numbers(batch["inputs"]) for batch in batches] == setting.plain_run(12)


def test_a_dataloader_cannot_index_a_pipeline():
    with pytest.raises(TypeError):
        next(iter(DataLoader(Wrapped().pipeline)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("names", ["ab", "abc", "a"])
def test_distributed_checkpoint_loads_a_changed_mixture_as_load_state_dict_does(tmp_path, names):
    def mixture(names):
        sources = {name: setting.counting_rows(ord(name)) for name in names}
        weights = {0: {name: 1 for name in names if name != "c"}}
        if "c" in names:
            weights[40] = dict.fromkeys(names, 1)
        return st.Pipeline(st.mix(sources, weights=weights), 4)

    def outcome(load):
        pipeline = mixture(names)
        try:
            load(pipeline)
        except st.CheckpointError as error:
            return str(error)
        return pipeline.step, next(iter(pipeline))["inputs"].tolist()

    saved = mixture("ab")
    saved.seek(7)
    assert isinstance(saved, Stateful)
    dcp.save({"data": saved}, checkpoint_id=tmp_path)

    result = outcome(lambda pipeline: dcp.load({"data": pipeline}, checkpoint_id=tmp_path))

    assert result == outcome(lambda pipeline: pipeline.load_state_dict(saved.state_dict()))
    assert "drew on b" in result if names == "a" else result[0] == 7


def test_four_batches_of_two_hold_the_rows_and_targets_of_one_of_eight():
    rows = st.documents(setting.ragged_corpus()[0], 8, pad_id=0, multiple_of=8)
    small, large = list(st.Pipeline(rows, 2)), list(st.Pipeline(rows, 8))

    for step, whole in enumerate(large):
        parts = small[4 * step : 4 * step + 4]
        assert [row for part in parts for row in part["inputs"].tolist()] == whole[
            "inputs"
        ].tolist()
        assert sum(part["loss_mask"].sum() for part in parts) == whole["loss_mask"].sum()


def test_the_helpers_that_need_no_framework_import_none():
    code = (
        "import sys, streamtok as st, streamtok.integrations\n"
        "st.data_ranks, st.records, st.pad_collate\n"
        "assert not {'torch', 'transformers', 'accelerate', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=setting.ROOT, check=True)
