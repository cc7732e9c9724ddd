"""A recipe gives the run that its calls would, and ends."""

import pickle

import pytest

import streamtok as st
from streamtok.recipes import building
from streamtok.storage import local
from tests.recipes.kitchen import RECIPE, VAL_ID, edited, steps_of


def by_hand(folder):
    web = st.open_corpus(folder / "web", split="train").select(lambda chunk: chunk["score"] >= 0.5)
    corpora = {
        "web": web,
        "python": st.open_corpus(folder / "python/train.bin", dtype="uint32"),
        "rust": st.open_corpus(folder / "rust", split="train"),
    }
    rows = st.mix(
        {name: st.windows(corpus, 8) for name, corpus in corpora.items()},
        {0: {"web": 7, "python": 2, "rust": 1}, 160: {"web": 3, "python": 2, "rust": 1}},
    )
    pipeline = st.Pipeline(rows, 4, global_batch_size=8, seed=1, output="numpy")
    pipeline.skip([3, 4, 24, 25])
    return pipeline


def test_it_is_the_run_of_the_same_calls_up_to_its_last_whole_step(cook, folder):
    pipeline = cook()
    assert (len(pipeline.steps()), len(pipeline)) == (26, 52)

    found = steps_of(pipeline)

    assert found == steps_of(by_hand(folder), 26)
    assert max(found) == 29  # 160 + 85 rows, in steps of 8.
    assert list(pipeline) == []


def test_states_pass_between_a_recipe_and_its_calls(cook, folder):
    whole, manual, pipeline = steps_of(cook()), by_hand(folder), cook()
    first = steps_of(manual, 6)
    pipeline.load_state_dict(manual.state_dict())
    second = steps_of(pipeline, 6)
    manual.load_state_dict(pipeline.state_dict())
    assert first | second | steps_of(manual, 14) == whole


def test_a_finished_run_that_is_resumed_gives_nothing(cook):
    steps_of(pipeline := cook())
    (resumed := cook(batch_size=2, rank=1, world_size=2)).load_state_dict(pipeline.state_dict())
    assert list(resumed) == []
    assert list(pickle.loads(pickle.dumps(pipeline))) == []


@pytest.mark.parametrize(("skip", "last"), [("[28, 99]", 27), ("[30, 31]", 29), ("[0, 1]", 29)])
def test_a_skip_does_not_move_the_end(cook, skip, last):
    pipeline = cook(edited("[3, 5], [24, 26]", skip))
    length, found = len(pipeline.steps()), steps_of(pipeline)
    assert (max(found), len(found)) == (last, length)


def test_steps_may_grow(cook):
    pipeline = cook(edited("size: 8", "size: {0: 4, 10: 16}"))
    assert len(pipeline) == 8 + 12 * 4
    assert [*map(len, steps_of(pipeline).values())] == [4] * 8 + [16] * 12


def test_groups_nest_in_any_order(cook):
    nested = "  all: {web: 7, code: 3}\n  code: {python: 2, low: 1}\n  low: {rust: 0.1}"
    text = edited("{web: 7, code: 3}", "{all: 1}", "  code: {python: 2, rust: 1}", nested)
    assert steps_of(cook(text)) == steps_of(cook())


@pytest.mark.parametrize(
    ("rows", "make"),
    [
        ("masked_windows", lambda corpus: st.windows(corpus, 24, document_masks=True)),
        ("packed\nrow_options: {pad_id: 3}", lambda corpus: st.packed(corpus, 24, pad_id=3)),
        ("documents", lambda corpus: st.documents(corpus, 24)),
    ],
)
def test_each_type_of_row_is_the_librarys(cook, folder, rows, make):
    text = f"seq_len: 24\nrows: {rows}\nsources: {{a: {{path: web}}}}\nphases: [{{tokens: 960}}]"
    mixed = st.mix({"a": make(st.open_corpus(folder / "web", split="train"))})
    expected = st.Pipeline(mixed, 4, output="numpy")
    assert cook(text).peek().keys() == expected.peek().keys()
    assert steps_of(cook(text)) == steps_of(expected, 10)


def test_too_many_passes_are_refused(cook):
    longer = edited("0.68K", "8K")  # About 610 rows of web, which has 249.
    cook(longer + "max_passes: 2.5")
    with pytest.raises(ValueError, match=r"run.yaml: max_passes: The source 'web' would get 2\.4"):
        cook(longer + "max_passes: 2")


def test_evaluation_gives_each_sources_filtered_val_split_once(cook):
    pipeline = cook(batch_size=7, evaluation=True, last_batch="keep")
    targets = [n for batch in pipeline for n in batch["targets"].ravel().tolist()]

    assert len(targets) == len(set(targets)) == 96 + 192 + 192
    assert all(n % 100_000 >= VAL_ID for n in targets)
    assert all(n % 100 >= 50 for n in targets if n < 100_000)


def test_a_source_without_a_val_split_is_named_and_can_be_given_one_or_left_out(cook):
    def rows_with(more):
        return cook(edited('*.bin"', f'train.bin"{more}'), evaluation=True).rows

    with pytest.raises(st.DataError, match=r"sources.python: .*`val: false`"):
        rows_with("")
    assert len(rows_with(", val: python/val.bin")) == 12 + 24 + 24
    assert len(rows_with(", val: false")) == 12 + 24


@pytest.mark.parametrize(
    "option", [{"seed": 2}, {"shuffle": False}, {"repeat": True}, {"global_batch_size": 4}]
)
def test_an_option_cannot_contradict_the_file(cook, option):
    with pytest.raises(ValueError, match=f"run.yaml: {next(iter(option))}: The recipe makes it"):
        cook(**option)


def test_there_is_no_short_last_step_and_none_after_it(cook):
    with pytest.raises(ValueError, match="last_batch: "):
        cook(last_batch="pad")
    assert len(cook().locate(29)) == 8
    with pytest.raises(ValueError, match="last step is 29"):
        cook().locate(30)


def test_an_option_may_repeat_the_file_or_give_a_step_size_that_it_lacks(cook):
    lacking = cook(edited("global_batch_size: 8\n", ""), global_batch_size=8)
    assert steps_of(cook(RECIPE, seed=1, global_batch_size=8)) == steps_of(lacking)


def test_a_folder_that_many_sources_lie_in_is_not_listed_for_each(tmp_path, monkeypatch):
    for number in range(40):
        (tmp_path / f"{number}.bin").write_bytes(bytes(range(100)))
    sources = ", ".join(f"s{n}: {{path: {n}.bin, dtype: uint8}}" for n in range(40))
    (file := tmp_path / "a.yaml").write_text(
        f"seq_len: 4\nsources: {{{sources}}}\nphases: [{{tokens: 1K}}]"
    )
    listed, scandir = [], local.os.scandir
    monkeypatch.setattr(local.os, "scandir", lambda path: listed.append(path) or scandir(path))

    st.Pipeline.from_recipe(file, 1, output="numpy")

    assert 1 <= listed.count(str(tmp_path)) <= building._OPENED_AT_ONCE
