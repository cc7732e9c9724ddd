"""Corpora are joined only if their recorded tokenizers give the ids the same meanings."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

import streamtok as st
from streamtok.corpus.vocabulary import describe_vocabulary
from streamtok.formats.layout import Manifest

WORDS = [f"w{id}" for id in range(3000)]
BASE = {3000: "<end>", 3001: "<|reserved_special_token_0|>"}


def tokenizer_json(words=WORDS, added=BASE, unigram=False):
    vocab = [[word, 0.0] for word in words] if unigram else {w: i for i, w in enumerate(words)}
    tokens = [{"id": id, "content": text} for id, text in added.items()]
    return json.dumps({"model": {"vocab": vocab}, "added_tokens": tokens}).encode()


def written(folder, text, *, described=True, ids=(1, 2, 3, 4, 5), name=None):
    """Write a corpus whose manifest names this tokenizer, which is kept beside its folder."""
    st.write(folder, [ids], dtype="uint16")
    (file := folder.with_suffix(".json")).write_bytes(text)
    sha256 = hashlib.sha256(text).hexdigest()
    record = {"name": name or str(file), "vocab_size": 3002, "sha256": sha256}
    record |= {"vocabulary": describe_vocabulary(text)} if described else {}
    path = folder / "train.streamtok.json"
    manifest = Manifest.decode(str(path), path.read_bytes())
    path.write_bytes(replace(manifest, tokenizer=record).encode())
    return folder


@pytest.mark.parametrize(
    ("other", "refusal"),
    [
        (tokenizer_json(added=BASE | {3001: "<|user|>", 3002: "<|tool|>"}), None),
        (tokenizer_json(added=BASE | {7: "w7"}), None),
        (tokenizer_json([*WORDS, "x", "y", "more"], {}), None),
        (tokenizer_json(unigram=True), None),
        (tokenizer_json([*WORDS[:-2], *WORDS[:-3:-1]]), "mean different things"),
        (tokenizer_json(WORDS[:20]), "mean different things"),
        (tokenizer_json(added={3000: "<pad>"}), "id 3000 means '<end>' in one but '<pad>'"),
    ],
    ids=["instruct", "marked", "extended", "unigram", "swapped", "small", "clash"],
)
def test_tokenizers_are_compared_by_what_ids_mean(tmp_path, other, refusal):
    written(tmp_path / "data" / "a", tokenizer_json())
    written(tmp_path / "data" / "b", other)
    if refusal:
        with pytest.raises(st.DataError, match=f"{refusal}.*check_tokenizer=False"):
            st.open_corpus(tmp_path / "data")
    assert st.open_corpus(tmp_path / "data", check_tokenizer=not refusal).num_documents == 2


@pytest.mark.parametrize("described", [False, True])
def test_early_manifests_agree_by_their_hash_or_else_need_their_file(tmp_path, described):
    early = written(tmp_path / "a", tokenizer_json(), described=False)
    same = written(tmp_path / "b", tokenizer_json(), described=described)
    other = written(tmp_path / "c", tokenizer_json(unigram=True), described=described)
    clashing = written(tmp_path / "d", tokenizer_json(added={3000: "<pad>"}), described=described)
    assert st.open_corpus([early, other]).num_documents == 2
    st.mix({folder.name: st.windows(st.open_corpus(folder), 4) for folder in (early, other)})
    with pytest.raises(st.DataError, match="id 3000 means"):
        st.open_corpus([early, clashing])

    (tmp_path / "a.json").write_bytes(tokenizer_json(unigram=True))
    assert st.open_corpus([early, same]).num_documents == 2
    with pytest.raises(st.DataError, match=r"not known to mean the same.*check_tokenizer=False"):
        st.open_corpus([early, other])


@pytest.mark.parametrize("is_on_the_hub", [False, True])
def test_an_early_manifests_tokenizer_is_found_by_its_name(tmp_path, monkeypatch, is_on_the_hub):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    model = tmp_path / "models--lab--model"
    (snapshot := model / "snapshots" / "abc").mkdir(parents=True)
    (snapshot / "tokenizer.json").write_bytes(tokenizer_json())
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text("abc")
    name = "lab/model" if is_on_the_hub else str(snapshot)
    early = written(tmp_path / "a", tokenizer_json(), described=False, name=name)
    later = written(tmp_path / "b", tokenizer_json(unigram=True))
    assert st.open_corpus([early, later]).num_documents == 2


def test_ids_are_checked_against_a_recorded_size_unasked(tmp_path):
    folder = written(tmp_path / "a", tokenizer_json(), ids=[1, 2, 3, 3002, 4])
    with pytest.raises(st.DataError, match="id 3002 at token offset 3"):
        next(iter(st.Pipeline(st.windows(st.open_corpus(folder), 4), 1, output="numpy")))
    assert st.open_corpus(folder, vocab_size=3003).read(3, 4) == [3002]
    np.arange(5000, dtype=np.uint16).tofile(raw := tmp_path / "raw.bin")
    assert st.open_corpus([folder, raw], dtype="uint16").vocab_size is None
