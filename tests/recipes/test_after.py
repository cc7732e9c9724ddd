"""`after` goes on with what an earlier recipe left, with no checkpoint of that."""

import shutil
from collections import Counter
from functools import partial

import pytest

import streamtok as st
from tests.recipes.kitchen import RECIPE, edited, steps_of

LATER = """\
after: first.yaml
seq_len: 16
global_batch_size: 4
sources:
  web: {path: web}
  python: {path: "python/*.bin"}
phases: [{tokens: 1280, weights: {web: 1, python: 3}}]
"""


def learnt(pipeline):
    found = Counter()
    for batch in pipeline:
        targets = batch["targets"]
        found.update(targets[batch.get("loss_mask", targets >= 0)].tolist())
    return found


@pytest.mark.parametrize("size", ["8", "{0: 4, 7: 12}"])
def test_it_is_what_unseen_gives_for_the_earlier_runs_last_state(cook, size):
    seen = learnt(
        first := cook(edited("size: 8", f"size: {size}", "24, 26", "9, 10"), 4, "first.yaml")
    )
    left = st.unseen(first.rows, first.state_dict(), tokens={"web": 320, "python": 960}).corpora
    sources = {name: st.windows(left[name], 16) for name in ("web", "python")}
    by_hand = st.Pipeline(st.mix(sources, {"web": 1, "python": 3}), 4, output="numpy")

    assert steps_of(cook(LATER)) == steps_of(by_hand, 20)
    later = learnt(cook(LATER))
    assert max((seen + later).values()) == 1
    assert all(n % 100 >= 50 for n in later if n < 100_000)


def test_a_third_recipe_repeats_neither_even_in_a_source_that_the_second_lacks(cook):
    seen = learnt(cook(name="first.yaml")) + learnt(cook(LATER, name="second.yaml"))
    third = edited("first", "second", "web: {path: web}", "rust: {path: rust}", text=LATER)
    last = learnt(cook(edited("web: 1, python: 3", "rust: 9, python: 1", text=third)))
    assert last.total() > 1200
    assert max((seen + last).values()) == 1


def test_a_remainder_that_is_too_small_gives_way_to_the_whole_source(cook):
    cook(edited("0.68K", "2K"), name="first.yaml")  # Leaves about 5% of web.
    later = learnt(cook(edited("web: 1, python: 3", "web: 1, python: 0", text=LATER)))
    assert (later.total(), max(later.values())) == (1280, 1)


def test_earlier_passes_count_towards_the_limit(cook):
    cook(name="first.yaml")  # About 0.62 passes of web, and the later recipe adds 0.16.
    cook(LATER + "max_passes: 0.85")
    with pytest.raises(ValueError, match=r"max_passes: The source 'web' would get 0\.7"):
        cook(LATER + "max_passes: 0.7")


def test_muted_documents_stay_muted_and_more_can_be_muted_or_filtered(cook):
    cook(edited("0.5]]", f"0.5]], mute: {[*range(5, 400, 10)]}"), name="first.yaml")
    more = f"path: web, mute: {[*range(6, 400, 10)]}, where: [[score, <, 0.9]]"
    later = learnt(cook(edited("path: web", more, text=LATER)))
    assert {n // 10 % 10 for n in later if n < 100_000} == {7, 8}


def test_another_path_under_the_same_name_is_new_data(cook):
    cook(edited("python: 2, rust: 1", "python: 2, rust: 0"), name="first.yaml")
    moved = edited("path: web", "path: rust", text=LATER)
    fresh = edited("after: first.yaml\n", "", 'bin"', 'bin", dtype: uint32', text=moved)
    assert len(cook(moved).rows.blended[0].rows) == len(cook(fresh).rows.blended[0].rows) == 249


MUTING = edited("path: web", "path: web, mute: [0]", 'bin"', 'bin", mute: [0], eos_id: 100009')


@pytest.mark.parametrize(
    "source", ["path: web", "path: copy", "path: [python/train.bin, python/val.bin], dtype: uint32"]
)
def test_earlier_tokens_by_another_name_escape_no_muting_and_no_limit(cook, folder, caplog, source):
    shutil.copytree(folder / "web", folder / "copy", dirs_exist_ok=True)
    renamed = edited("web: {path: web", f"best: {{{source}", "web: 1", "best: 1", text=LATER)
    cook(MUTING, name="first.yaml")
    with pytest.raises(ValueError, match=r"sources\.best: It has tokens of .*`mute`"):
        cook(renamed)
    cook(name="first.yaml")
    with pytest.raises(ValueError, match=r"sources\.best: It has tokens of .*`max_passes`"):
        cook(renamed + "max_passes: 9")
    cook(LATER)
    assert "afresh" not in caplog.text
    assert len(cook(renamed).steps()) == 20
    assert "afresh" in caplog.text


def test_earlier_tokens_may_have_another_name_if_it_mutes_the_same(cook):
    cook(MUTING, name="first.yaml")
    source = "best: {path: web, mute: [0, 1]"
    later = learnt(cook(edited("web: {path: web", source, "web: 1", "best: 1", text=LATER)))
    assert min(later) >= 20


def test_a_source_stays_muted_after_a_recipe_that_gave_its_name_to_other_data(cook):
    cook(edited("0.5]]", f"0.5]], mute: {[*range(5, 400, 10)]}"), name="first.yaml")
    cook(edited("path: web", "path: rust", text=LATER), name="second.yaml")
    last = learnt(cook(edited("first", "second", text=LATER)))
    assert {n // 10 % 10 for n in last if n < 100_000} == {6, 7, 8, 9}


def test_a_filtered_remainder_that_was_used_up_gives_way_to_the_whole_source(cook):
    def stage(tokens, where="[]", after=""):
        source = f"sources: {{a: {{path: rust, where: {where}}}}}"
        return f"seq_len: 8\n{source}\nphases: [{{tokens: {tokens}}}]\n{after}"

    cook(stage(2000), 1, "first.yaml")
    second = partial(stage, where="[[score, <, 0.5]]", after="after: first.yaml")
    num_left = len(cook(second(8), 1).rows.blended[0].rows)
    cook(second(8 * num_left), 1, "second.yaml")
    assert num_left < len(cook(stage(8, after="after: second.yaml"), 1).rows.blended[0].rows) == 249


def test_naming_the_train_split_changes_nothing(cook):
    cook(name="first.yaml")
    named = edited("path: web", "path: web, split: train", text=LATER)
    assert cook(named).state_dict() == cook(LATER).state_dict()


def test_it_resumes_and_is_refused_once_the_earlier_recipe_has_changed(cook):
    cook(name="first.yaml")
    start = steps_of(pipeline := cook(LATER), 7)
    (resumed := cook(LATER, 2)).load_state_dict(saved := pipeline.state_dict())
    assert start | steps_of(resumed) == steps_of(cook(LATER))

    cook(edited("0.68K", "0.8K"), name="first.yaml")
    with pytest.raises(st.CheckpointError, match="or after"):
        cook(LATER).load_state_dict(saved)


def test_what_would_change_the_earlier_run_is_refused(cook):
    cook(name="first.yaml")
    with pytest.raises(ValueError, match=r"sources\.web: .* another eos_id"):
        cook(edited("path: web", "path: web, eos_id: 1", text=LATER))
    cook(edited("global_batch_size: 8\n", ""), name="first.yaml")
    with pytest.raises(ValueError, match=r"first\.yaml: global_batch_size"):
        cook(LATER)


def test_muting_in_mid_run_moves_no_row_and_unmuting_must_be_meant(cook):
    muted = edited("path: rust", "path: rust, mute: [3]", text=RECIPE)
    start = steps_of(pipeline := cook(), 7)
    (resumed := cook(muted)).load_state_dict(pipeline.state_dict())
    assert start | steps_of(resumed) == steps_of(cook())
    with pytest.raises(st.CheckpointError, match=r"run\.yaml: .*rust"):
        cook().load_state_dict(resumed.state_dict())


def test_evaluation_opens_and_filters_a_source_as_the_earlier_recipe_did(cook):
    cook(name="first.yaml")
    assert [len(part.rows) for part in cook(LATER, evaluation=True).rows.blended] == [6, 12]


def test_a_source_that_moves_in_both_recipes_goes_on_as_it_was(cook, folder):
    saved = cook(name="first.yaml").state_dict()
    start = steps_of(pipeline := cook(LATER), 7)
    unbroken = steps_of(cook(LATER))
    shutil.copytree(folder / "web", folder / "copy", dirs_exist_ok=True)
    cook(edited("path: web", "path: copy"), name="first.yaml").load_state_dict(saved)
    moved = cook(edited("path: web", "path: copy", text=LATER))
    moved.load_state_dict(pipeline.state_dict())
    assert start | steps_of(moved) == unbroken
