"""Megatron, GPT-NeoX and fairseq pairs."""

import numpy as np
import pytest

import streamtok as st
from streamtok.formats.readers import megatron
from streamtok.storage import Session, with_session
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused
from tests.support.http_server import HttpServer

DOCS = w.documents()


@pytest.mark.parametrize("dtype", w.MEGATRON_CODES)
@pytest.mark.parametrize("fairseq", [False, True])
def test_every_dtype_and_index_layout(tmp_path, dtype, fairseq):
    docs = w.documents(dtype=dtype)
    assert_holds(w.megatron(tmp_path / "a", docs, fairseq=fairseq), docs)


@pytest.mark.parametrize("name", ["v1.5.text", "v1.5.text.bin", "v1.5.text.idx", "*.bin", "*.idx"])
def test_a_pair_goes_by_its_prefix_or_either_file(tmp_path, name):
    w.megatron(tmp_path / "v1.5.text", DOCS)
    assert_holds(tmp_path / name, DOCS)


def test_a_prefix_works_on_s3_and_http(tmp_path, s3):
    w.megatron(tmp_path / "text", DOCS)
    assert_holds(f"{s3.upload(tmp_path)}/text", DOCS, storage_options=s3.storage_options)
    with HttpServer(tmp_path) as server:
        assert_holds(f"{server.endpoint}/text", DOCS)


def test_sentences_are_joined_into_documents_and_empty_ones_count(tmp_path):
    parts = w.documents(lengths=[3, 4, 0, 5, 6, 7])
    w.megatron(tmp_path / "a", parts, [0, 0, 2, 3, 3, 6, 6])
    none = parts[2]
    assert_holds(tmp_path, [none, w.joined(parts[:2]), none, none, w.joined(parts[3:]), none])


@pytest.mark.parametrize("index", [[], [0], [0, 2, 5]])
def test_an_unmerged_document_index_gives_way_to_the_sequences(tmp_path, index):
    assert_holds(w.megatron(tmp_path / "a", DOCS, index), DOCS)


def test_a_legacy_index_is_refused_even_if_documents_are_not_wanted(tmp_path):
    w.overwrite(w.megatron(tmp_path / "a", DOCS).with_suffix(".idx"), 0, b"TNTIDX\0\0")
    assert_refused(tmp_path, "`lazy`.*st.write", dtype="uint16", document_index=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"code": 6}, "floating-point"),
        ({"code": 7}, "floating-point"),
        ({"code": 4}, "implies"),
        ({"modes": bytes(12)}, "multimodal"),
        ({"version": 3}, "Fast-LLM"),
        ({"index": [0, 13]}, "last sequence"),
        ({"index": [1, 12]}, "first token"),
    ],
)
def test_a_wrong_index_is_refused_even_given_a_dtype(tmp_path, options, message):
    assert_refused(w.megatron(tmp_path / "a", DOCS, **options), message, dtype="uint16")


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_half_a_pair_is_refused(tmp_path, suffix):
    w.megatron(tmp_path / "a", DOCS)
    w.megatron(tmp_path / "b", DOCS).with_suffix(suffix).unlink()
    assert_refused(tmp_path, r"\.bin is missing|lost its index", dtype="uint16")


def test_another_tools_idx_is_a_question(tmp_path):
    w.raw(tmp_path / "a.bin", DOCS)
    w.edges(DOCS).tofile(tmp_path / "a.idx")
    assert_refused(tmp_path, r"a\.idx does not start as.*document_index=False", dtype="uint16")
    assert_holds(tmp_path, DOCS, indexed=False, dtype="uint16", document_index=False)


@pytest.mark.parametrize("labels", ["d_label_document", "d_text_label_document"])
def test_neox_labels_are_the_mask_and_not_tokens(tmp_path, labels):
    docs = w.documents(dtype="int32")
    w.megatron(tmp_path / "d_text_document", docs)
    w.megatron(tmp_path / labels, [np.where(doc % 2, doc, -100) for doc in docs])
    assert_holds(tmp_path, docs, mask=w.joined(docs) % 2)
    assert_holds(tmp_path / "d_text_document", docs, mask=w.joined(docs) % 2)
    assert not st.open_corpus(tmp_path, mask=False).has_mask
    assert_refused(tmp_path / labels, "labels, not tokens")


def test_megatrons_cached_orders_are_not_tokens(tmp_path):
    w.megatron(tmp_path / "a", DOCS)
    np.save(tmp_path / "a_train_indexmap_10ns_2048sl_1234s_doc_idx.npy", np.arange(9))
    np.save(tmp_path / "0f3a-GPTDataset-valid-shuffle_index.npy", np.arange(9))
    assert_holds(tmp_path, DOCS)


def test_a_large_index_is_read_only_in_the_parts_asked_for(tmp_path, monkeypatch):
    w.megatron(tmp_path / "a", list(np.ones((50_000, 3), np.uint16)))
    index_bytes, fill = [], Session.fill

    async def counting(self, reads):
        index_bytes.extend(r.buffer.nbytes for r in reads if r.file.name == "a.idx")
        await fill(self, reads)

    monkeypatch.setattr(Session, "fill", counting)
    index = st.open_corpus(tmp_path).shards[0].documents
    ends = with_session(lambda session: index.ends(session, 30_000, 30_002))
    assert isinstance(index, megatron.MegatronIndex)
    assert ends.tolist() == [90_003, 90_006]
    assert sum(index_bytes) < 2048


@pytest.mark.parametrize("others", [[], ["d_chat_document"]])
def test_labels_without_their_tokens_are_not_read_as_tokens(tmp_path, others):
    docs = w.documents(dtype="int32")
    w.megatron(tmp_path / "d_label_document", [np.where(doc % 2, doc, -100) for doc in docs])
    for name in others:
        w.megatron(tmp_path / name, docs)
    assert_refused(tmp_path, "labels, not tokens")
