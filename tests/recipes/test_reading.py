"""A recipe as people type or save it gives the same run, or a message that names the cause."""

import traceback

import pytest

import streamtok as st
from streamtok.recipes.schema import read_recipe
from tests.recipes.kitchen import RECIPE, edited, steps_of

SAME = {
    "byte order mark": RECIPE.encode("utf-8-sig"),
    "UTF-16": RECIPE.encode("utf-16"),
    "CRLF": RECIPE.replace("\n", "\r\n"),
    "CR": RECIPE.replace("\n", "\r"),
    "comments": "--- # Größe\n" + RECIPE.replace("\n", "  # why\n\n") + "...",
    "exponent": edited("1_280", "1.28e3"),
    "unit": edited("1_280", "1.28 k"),
    "quoted": edited("1_280", "'1280'", "seed: 1", 'seed: "1"'),
    "leading zero": edited("[24, 26]", "[024, 026]"),
    "decimals": edited("web: 7, code: 3", "web: .7, code: 3e-1"),
    "fractions": edited("python: 2, rust: 1", "python: 2/3, rust: 1/3"),
    "group named no": edited("code", "no"),
    "group named null": edited("code", "null"),
    "group named 1.10": edited("code", "1.10"),
    "anchors": edited(
        "web: {path", "web: &a {path", "{path: rust}", "{<<: *a, path: rust, where: []}"
    ),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_it_is_the_same_run(cook, text):
    assert cook(text).state_dict() == cook().state_dict()
    assert len(cook(text)) == 52


@pytest.mark.parametrize("name", ["no", "on", "true", "null", "2024_01", "010", "1e3"])
def test_a_sources_name_is_what_was_typed(cook, name):
    assert name in cook(edited("rust:", f"{name}:")).plan().sources


def test_no_is_a_language_in_a_filter(cook):
    text = "seq_len: 8\nsources: {a: {path: web, where: [[lang, ==, no]]}}\nphases: [{tokens: 1K}]"
    documents = {n // 10 for rows in steps_of(cook(text)).values() for row in rows for n in row}
    assert {number % 3 for number in documents} == {1}


ALIASES = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
MISTAKES = [
    ("a0: &a0 {b: c}\n" + ALIASES + RECIPE, "with its aliases"),
    (edited('">="', ">="), "put quotes around a sign"),
    (edited('">="', "!="), "quotes around a sign"),
    (RECIPE + "after:", "after: "),
    (edited("uint32", "uint32, eos_id: end"), "sources.python.eos_id: "),
    (RECIPE + "seed: 2", "line 14: the key 'seed' is given twice"),
    (edited("web: 7,", "web: 7, 'web': 1,"), "line 11: the key 'web' is given twice"),
    (edited("seq_len", "seqlen"), "seqlen: There is no such key. Did you mean 'seq_len'?"),
    (edited("dtype", "dtpye"), "sources.python.dtpye: There is no such key. Did you mean 'dtype'?"),
    (edited("K, weights", "K, weight"), "phases[1].weight: There is no such key. Did you mean 'w"),
    (edited("code: 3", "cdoe: 3"), "weights: There is no source or group 'cdoe'. Did you mean 'co"),
    (edited("score", "scores"), "Did you mean 'score'?"),
    (edited("seed: 1", "seed:\xa01"), "plain spaces"),
    (RECIPE + "rows:", "rows: Input should be"),
    (RECIPE + "max_passes:", "max_passes: Input should be"),
    (RECIPE + "rows: pakced", "Did you mean 'packed'?"),
    (RECIPE + "row_options: {pad_id: 1}", "row_options.pad_id is not for rows='windows'"),
    (edited('">="', '"=>"'), "sources.web.where[0][1]"),
    (edited("0.5", "high"), "sources.web: Cannot tell if score >= 'high'"),
    (edited("0.5", "0,5"), "sources.web.where[0]"),
    (edited("1_280", "1,280"), "phases[0].280"),
    (edited("1_280", "1.280"), "phases[0].tokens: must be a whole number"),
    (edited("1_280", "300.000"), "phases[0].tokens: must be a whole number"),
    (edited("1_280", "2TB"), "phases[0].tokens: must be a whole number"),
    (edited("1_280", "7"), "phases[0].tokens: 7 tokens make no row"),
    (edited("web: 7", "web: -7"), "phases[0].weights.web"),
    (edited("web: 7", "web: .nan"), "phases[0].weights.web"),
    (edited("web: 7", "web: 7/0"), "phases[0].weights.web"),
    (edited("web: 7", "web: true"), "phases[0].weights.web"),
    (edited("web: 7, code: 3", "web: 0"), "phases[0].weights: At least one"),
    (edited("seed: 1", "seed: true"), "seed"),
    (edited(", rust: 1", ""), "phases: weights has no entry for rust"),
    (edited("rust: 1", "code: 1"), "groups: A group holds itself"),
    (edited("code", "rust"), "groups: A source has the name 'rust'"),
    (edited("[3, 5]", "[3, 3]"), "skip: A range stops before"),
    (edited("[3, 5]", "3"), "skip[0]"),
    (edited("path: rust", "path: rest"), "sources.rust: "),
    (edited("{path: rust}", "rust"), "sources.rust: It needs keys"),
    (edited("size: 8", "size: 800"), "phases: They have 245 rows"),
    (edited("size: 8", "size: 6"), "global_batch_size=6 is not a multiple of 4"),
    (edited("  rust:", "\trust:"), "line 7: found character '\\t'"),
    (RECIPE + "---\n" + RECIPE, "line 14: but found another document"),
    (("# Größe\n" + RECIPE).encode("latin-1"), "in UTF-8"),
    ("", "seq_len: Field required"),
    ("- a", "the top level: It needs keys"),
    ("[" * 5000, "cannot be read"),
    (RECIPE + "after: run.yaml", "would come after itself"),
    (RECIPE + "after: gone.yaml", "gone.yaml: It cannot be read"),
    (RECIPE + '"\\e[2J": 1', r"\x1b[2J: There is no such key"),
]


@pytest.mark.parametrize(("text", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_gets_the_file_and_the_cause(cook, text, words):
    with pytest.raises((ValueError, st.StreamtokError), match=r"run\.yaml: ") as caught:
        cook(text)
    assert words in str(caught.value)


def test_no_code_in_the_file_is_run(cook, tmp_path):
    with pytest.raises(ValueError, match=r"line 14: .*python/object"):
        cook(RECIPE + f"max_passes: !!python/object/apply:os.mkdir [{tmp_path}/made]")
    assert not (tmp_path / "made").exists()


SECRET = "hunter" + "2"


@pytest.mark.parametrize(
    "source",
    [
        "path: rust, storage_options: {key: me, secret: SECRET}",
        "path: rust, storage_options: {client_kwargs: {aws_secret_access_key: SECRET}}",
        "path: rust, storage_option: {secret: SECRET}",
        "path: rust, storage_options: [SECRET]",
        "path: rust, storage_options: {secret: SECRET",
        "path: 'http://me:SECRET@127.0.0.1/a.bin'",
        "path: 'http://127.0.0.1/a.bin?signature=SECRET'",
    ],
)
def test_a_secret_is_refused_and_not_shown(tmp_path, source):
    (file := tmp_path / "a.yaml").write_text(edited("path: rust", source.replace("SECRET", SECRET)))
    with pytest.raises(ValueError, match=r"a\.yaml") as caught:
        read_recipe(file)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_keys_are_passed_beside_the_file_and_stay_out_of_the_state(cook, folder, s3):
    keys = dict(s3.storage_options)
    options = f"storage_options: {{endpoint_url: '{keys.pop('endpoint_url')}'}}"
    text = edited("path: rust", f"path: '{s3.upload(folder / 'rust')}', {options}")
    pipeline = cook(text, storage_options=keys)
    assert pipeline.state_dict() == cook().state_dict()
    assert steps_of(pipeline) == steps_of(cook())


def test_paths_count_from_the_files_folder_whatever_that_is_called(cook, folder, tmp_path):
    (odd := tmp_path / "runs [old]").mkdir()
    for name in ("web", "python", "rust"):
        (odd / name).symlink_to(folder / name)
    (odd / "run.yaml").write_text(RECIPE)
    assert st.Pipeline.from_recipe(odd / "run.yaml", 4).state_dict() == cook().state_dict()
