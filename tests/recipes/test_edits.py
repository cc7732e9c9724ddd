"""A state loads after its recipe's future was edited, and is refused if its past was."""

import pytest

import streamtok as st
from tests.recipes.kitchen import edited, steps_of

COOL_DOWN = "  - {tokens: 0.68K, weights: {web: 1, code: 1}}\n"


def state_after(pipeline, step):
    pipeline.seek(step - 1)
    steps_of(pipeline, 1)
    return pipeline.state_dict()


@pytest.mark.parametrize(
    "changes",
    [
        ("web: 1, code: 1", "web: 1, code: 5"),
        ("0.68K", "2K"),
        ("1_280", "640"),
        ("1_280", "1600"),
        (COOL_DOWN, ""),
        (COOL_DOWN, COOL_DOWN + "  - {tokens: 1K, weights: {rust: 1}}\n"),
        ("web: 1, code: 1", "new: 1", "groups:", "  new: {path: web, split: val}\ngroups:"),
        (", [24, 26]", ""),
        ("[24, 26]", "[10, 12], [25, 27]"),
        ("size: 8", "size: {0: 8, 10: 4}"),
        ("size: 8", "size: {0: 8, 12: 4}"),
        ("path: rust", "path: ./web/../rust/"),
    ],
    ids=repr,
)
def test_after_an_edit_of_the_future_it_goes_on_as_the_new_file_would_have(cook, changes):
    saved, unbroken = state_after(cook(), 10), steps_of(cook(edited(*changes)))
    (resumed := cook(edited(*changes), batch_size=2)).load_state_dict(saved)
    assert steps_of(resumed) == {step: rows for step, rows in unbroken.items() if step >= 10}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        (("web: 7", "web: 6"), r"phases\[0\].weights"),
        (("web: 1, code: 1", "web: 2, code: 1"), r"phases\[1\].weights"),
        (("python: 2", "python: 3"), "groups"),
        (("1_280", "1_200"), r"phases\[0\].tokens"),
        (("1_280", "1_360"), r"phases\[0\].tokens"),
        (("0.68K", "16"), r"phases\[1\].tokens"),
        (("0.5", "0.6"), "sources.web.where"),
        (("path: rust", "path: web"), "sources.rust"),
        (("seed: 1", "seed: 2"), "seed"),
        (("seed: 1", "seed: 1\nshuffle: exact"), "shuffle"),
        (("seq_len: 8", "seq_len: 4"), "seq_len"),
        (("uint32", "uint32, eos_id: 9", "seed: 1", "seed: 1\nrows: masked_windows"), "or rows"),
        (("size: 8", "size: 4"), r"global_batch_size: .*\{0: 8, 22: 4\}"),
        (("[3, 5], ", ""), "skip"),
        (("[3, 5]", "[3, 6]"), "skip"),
    ],
    ids=repr,
)
def test_after_an_edit_of_the_past_it_is_refused_with_the_key(cook, changes, key):
    saved, pipeline = state_after(cook(), 22), cook(edited(*changes))
    before = pipeline.state_dict()
    with pytest.raises(st.CheckpointError, match=f"run.yaml: .*{key}"):
        pipeline.load_state_dict(saved)
    assert pipeline.state_dict() == before


def test_a_skip_made_in_code_outlasts_edits_of_the_files(cook):
    (pipeline := cook()).skip([23, 26])
    (resumed := cook(edited(", [24, 26]", ""))).load_state_dict(state_after(pipeline, 22))
    assert [*steps_of(resumed)] == [22, 24, 25, 27, 28, 29]


def test_a_skip_that_starts_at_the_checkpoint_can_be_taken_back(cook):
    (resumed := cook(edited(", [24, 26]", ""))).load_state_dict(state_after(cook(), 24))
    assert [*steps_of(resumed)] == [*range(24, 30)]


def test_a_finished_run_can_be_made_longer(cook):
    longer = edited("0.68K", "1K")
    first = steps_of(pipeline := cook())
    (resumed := cook(longer)).load_state_dict(pipeline.state_dict())
    assert first | steps_of(resumed) == steps_of(cook(longer))


def test_skipped_steps_cannot_come_to_mean_other_rows(cook):
    text = edited("global_batch_size: 8\n", "")
    with pytest.raises(st.CheckpointError, match="global_batch_size"):
        cook(text, rank=0, world_size=2).load_state_dict(state_after(cook(text), 10))
