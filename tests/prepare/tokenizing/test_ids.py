import inspect
import pydoc_data.topics
import textwrap

import pytest
import tokenizers

import streamtok as st
from streamtok.prepare.tokenizing import documents, engines, readers, share
from streamtok.prepare.tokenizing.tokenizers import recorded_tokenizer
from tests.cli.running import error_of, run, run_json
from tests.prepare.tokenizing.helpers import GPT2, SMOL, ids_in, jsonl, prose

SCRIPTS = [
    "Привет, мир! Ελληνικά. עברית العربية ١٢٣",
    "日本語のテキスト、中文。 한국어 ภาษาไทย नमस्ते தமிழ் አማርኛ",
    "nai\u0308ve ﬁn ½ 👩\u200d💻\u00a0\u2028 x  1\t\t22\r\n 333 ",
    " bytes that some vocabularies lack: \x04\x06 \U000f0000",
    "Title\n" + "-" * 31,
]
TEXTS = [inspect.getsource(textwrap), *[*pydoc_data.topics.topics.values()][:8], *SCRIPTS]
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_PATTERN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MODELS = [GPT2, SMOL, "google-t5/t5-small", "FacebookAI/xlm-roberta-base", "llama"]


def from_transformers(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", MODELS)
def test_ids_are_the_models_own_and_quoted_tokens_stay_text(name, auto, llama, out, monkeypatch):
    monkeypatch.setattr(engines, "PIECE_CHARS", 1500)
    model = from_transformers(llama) if name == "llama" else auto(name)
    end = model.eos_token_id
    quoting = [f"a{token} b {token}" for token in (model.eos_token, model.bos_token or "<pad>")]
    texts = [*TEXTS, "\uff1c/s\uff1e", *quoting]
    report = st.tokenize(iter(texts), out, tokenizer=model, reference=True)
    expected = [ids if ids[-1] == end else [*ids, end] for ids in model(TEXTS).input_ids]
    stored = ids_in(out)
    assert stored[: len(TEXTS)] == expected
    assert report.num_quoting == 2 + sum("</s>" in text for text in TEXTS)
    controls = set(model.all_special_ids) - {model.unk_token_id} | {end}
    assert not any(controls & set(ids[1:-1]) for ids in stored)
    if name not in MODELS[2:4]:
        assert model.decode(stored[-1], skip_special_tokens=True) == quoting[-1]
        again = st.tokenize(
            [{"text": each} for each in texts], out, tokenizer=model, overwrite=True
        )
        assert (again.engine, ids_in(out)) == ("gigatoken", stored)


def test_the_tokens_at_the_edges_can_be_changed(llama, save, out):
    command = ("tokenize", save("a.txt", b"the"), "-o", out, "--tokenizer", llama, "--overwrite")
    _, *the = from_transformers(llama)("the").input_ids
    for options, expected in {
        (): [1, *the, 2],
        ("--no-bos",): [*the, 2],
        ("--no-eos",): [1, *the],
        ("--bos-id", 7, "--eos-id", 500): [7, *the, 500],
    }.items():
        run(*command, *options)
        assert ids_in(out) == [expected]
    assert run_json("verify", out)["ok"]


def test_formatted_text_is_parsed_on_request_and_ends_in_one_end_token(llama, out):
    texts = ["<s>the</s>the</s>"]
    report = st.tokenize(iter(texts), out, tokenizer=llama, special_tokens="parse")
    assert ids_in(out) == from_transformers(llama)(texts, add_special_tokens=False).input_ids
    assert report.num_quoting == 0


@pytest.mark.parametrize("read_size", [7, 11, 16, 1 << 20])
def test_an_end_token_alone_on_a_line_separates_documents(llama, save, out, monkeypatch, read_size):
    monkeypatch.setattr(readers, "READ_SIZE", read_size)
    texts = ["one\n\ntwo", "a long line</s> with it", "\nthree\n", "four"]
    data = "</s>\n" + "\n</s>\n".join(texts) + "\n</s>\n </s> \n\n</s>"
    st.tokenize(save("a.txt", data.replace("\n", "\r\n").encode()), out, tokenizer=llama)
    stored = ids_in(out)
    st.tokenize(iter(texts), out, tokenizer=llama, overwrite=True)
    assert stored == ids_in(out)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_huge_text_is_several_documents_with_its_own_ids(llama, save, out, monkeypatch, name):
    monkeypatch.setattr(documents, "DOCUMENT_CHARS", 4000)
    text = prose(5000)
    st.tokenize(
        save(name, jsonl([text]) if "json" in name else text.encode()), out, tokenizer=llama
    )
    corpus = st.open_corpus(out)
    assert corpus.num_documents > 2
    assert (corpus.bos_id, corpus.eos_id) == (1, 2)
    assert corpus.read(0, len(corpus)).tolist() == [*from_transformers(llama)(text).input_ids, 2]


def test_a_bare_file_loses_its_saved_settings_and_must_name_its_end_token(llama, tmp_path, out):
    bare = tokenizers.Tokenizer.from_file(f"{llama}/tokenizer.json")
    texts = [prose(200), "the"]
    expected = [each.ids for each in bare.encode_batch(texts)]
    bare.enable_truncation(8)
    bare.enable_padding(length=8)
    bare.model.dropout = 0.5
    bare.save(str(path := tmp_path / "saved.json"))
    (tmp_path / "a.jsonl").write_bytes(jsonl(texts))
    command = ("tokenize", tmp_path / "a.jsonl", "-o", out, "--tokenizer", path)
    assert "1 (<s>), 2 (</s>)" in error_of(*command, status=2)
    run(*command, "--no-eos")
    assert ids_in(out) == expected
    assert "Could not load" in error_of(*command[:-1], tmp_path / "absent")


def test_the_recorded_tokenizer_loads_unless_it_has_changed(llama, out):
    st.tokenize(iter(["the"]), out, tokenizer=llama)
    record = st.open_corpus(out).shards[0].tokenizer
    assert recorded_tokenizer(record).text_of(ids_in(out)[0]) == "<s> the</s>"
    with pytest.raises(st.DataError, match="has changed"):
        recorded_tokenizer(record | {"vocabulary": {}})


@pytest.mark.parametrize("parts", [[None], ["0/3", "2/3", "1/3"], ["2/3", "0/3", "1/3"]])
def test_one_wrong_sample_gives_the_whole_job_to_the_reference(
    llama, save, out, monkeypatch, parts
):
    texts = [f"the {number}" for number in range(100, 400)]
    real = engines.Fast._encode

    def faulty(engine, batch):
        """Wrong from the start, but caught only near the end."""
        ids, lengths = real(engine, batch)
        return ids + batch[0].startswith("the "), lengths

    def late(engine, batch, num_chars):
        return {0} if "the 390" in batch else set()

    monkeypatch.setattr(engines.Fast, "_encode", faulty)
    monkeypatch.setattr(engines.Fast, "_sample", late)
    monkeypatch.setattr(share, "BATCH_CHARS", 5000)
    source = save("a.jsonl", jsonl(texts))
    for part in parts:
        report = st.tokenize(source, out, tokenizer=llama, shard_tokens=200, part=part)
    assert report.engine == "tokenizers"
    assert ids_in(out) == [[*ids, 2] for ids in from_transformers(llama)(texts).input_ids]


def test_sampling_goes_on_for_as_long_as_the_job(llama):
    spec = from_transformers(llama).backend_tokenizer.to_str()
    engine = engines.Fast(engines.Reference(spec))
    batch = ["the " * 500] * 2000
    assert len(engine._sample(batch, 4_000_000)) > 60
    assert 90 < sum(len(engine._sample(batch, 4_000_000)) for _ in range(100)) < 110


def test_letters_that_only_one_engine_knows_get_the_models_ids_with_no_sample(auto, monkeypatch):
    monkeypatch.setattr(engines.Fast, "_sample", lambda *_: set())
    spec = (model := auto(GPT2)).backend_tokenizer.to_str()
    codes = [*range(0x870, 0x8A0), *range(0x10940, 0x10960), 0x323B0, 0x1F600]
    texts = ["plain", *(f"It is {chr(code)}'ll or 2{chr(code)}'s" for code in codes)]
    ids, _ = engines.Fast(engines.Reference(spec)).encode(texts)
    assert ids.tolist() == [token for each in model(texts).input_ids for token in each]


def test_marks_and_cases_that_only_one_engine_knows_get_the_models_ids_with_no_sample(monkeypatch):
    monkeypatch.setattr(engines.Fast, "_sample", lambda *_: set())
    splitters = tokenizers.pre_tokenizers
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.normalizer = tokenizers.normalizers.NFC()
    model.pre_tokenizer = by_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=splitters.ByteLevel.alphabet(), show_progress=False
    )
    model.train_from_iterator(["\u0295B"], trainer)
    by_case = splitters.Split(tokenizers.Regex(O200K_PATTERN), "isolated")
    model.pre_tokenizer = splitters.Sequence([by_case, by_bytes])
    spec = model.to_str()
    engine = engines.Fast(engines.Reference(spec))
    for text in ["a\u0316\u1dfa", "a\u0898\u0316", "\u0295Bb", "\U00011935\U00011930"]:
        assert engine.encode([text])[0].tolist() == model.encode(text).ids
    assert not engine._doubts("Привет 日本語 မြန်မာ 🙂")
