"""Raw tokens with files beside them: OLMo, Dolma and datatrove."""

import gzip

import numpy as np
import pytest

import streamtok as st
from streamtok.formats.readers import olmo
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused, tokens_of

DOCS = w.documents(lengths=[30, 0, 41, 7, 0, 22])
MASK = w.joined(DOCS) % 3 > 0


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int64"])
def test_dolma_dtype_and_documents_come_from_a_csv_with_quoted_ids(tmp_path, dtype):
    docs = w.documents(dtype=dtype, lengths=[30, 0, 41])
    assert assert_holds(w.dolma(tmp_path / "part-0-00000.npy", docs), docs).dtype == dtype


def test_dolma_sidecar_outranks_end_tokens_inside_documents(tmp_path):
    docs = [np.array([5, 2, 6, 2], np.uint16), np.array([7, 2], np.uint16)]
    assert_holds(w.dolma(tmp_path / "a.npy", docs), docs, eos_id=2)


@pytest.mark.parametrize("sidecar", [b"", gzip.compress(b"")])
def test_dolma_file_that_never_got_a_document_holds_no_tokens(tmp_path, sidecar):
    w.dolma(tmp_path / "part-0.npy", DOCS)
    (tmp_path / "part-1.npy").write_bytes(bytes(4096))
    (tmp_path / "part-1.csv.gz").write_bytes(sidecar)
    assert_holds(tmp_path, DOCS, dtype="uint16")
    w.raw(tmp_path / "part-1.npy", DOCS)
    assert_refused(tmp_path, "differ in their tokens")


def test_large_dolma_sidecars_wait_until_documents_are_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(olmo, "EAGER_BYTES", 0)
    parts = [w.documents(100 * n, "uint32") for n in (1, 2, 3)]
    for number, docs in enumerate(parts):
        w.dolma(tmp_path / f"part-{number}.npy", docs)
    assert_holds(tmp_path, [doc for docs in parts for doc in docs])

    w.overwrite(tmp_path / "part-2.csv.gz", 200, bytes(50))
    corpus = st.open_corpus(tmp_path)
    assert len(tokens_of(corpus)) == sum(len(w.joined(docs)) for docs in parts)
    with pytest.raises(st.DataError, match=r"part-2\.csv\.gz is damaged"):
        corpus.document_lengths()
    w.dolma(tmp_path / "part-2.npy", w.documents(lengths=[10] * 300))
    assert_refused(tmp_path, "narrower")


@pytest.mark.parametrize(
    ("tokens", "mask"),
    [
        ("input_ids", "label_mask"),
        ("token_ids_part_0000", "labels_mask_part_0000"),
        ("token_ids_part_0000", "labels_mask_0000"),
    ],
)
@pytest.mark.parametrize("save", [np.save, lambda path, array: array.tofile(path)])
def test_olmo_masks_are_masks_even_when_a_glob_matches_them(tmp_path, tokens, mask, save):
    save(tmp_path / f"{tokens}.npy", w.joined(DOCS))
    save(tmp_path / f"{mask}.npy", MASK)
    for source in ("*.npy", f"{tokens}.npy"):
        assert_holds(tmp_path / source, DOCS, indexed=False, mask=MASK, dtype="uint16")
    unmasked = st.open_corpus(tmp_path, dtype="uint16", mask=False)
    assert (unmasked.num_tokens, unmasked.has_mask) == (len(MASK), False)
    assert_refused(tmp_path / f"{mask}.npy", "is a sidecar", dtype="uint16")


def test_olmo_mask_shows_up_a_wrong_dtype(tmp_path):
    w.raw(tmp_path / "input_ids.npy", DOCS)
    MASK.tofile(tmp_path / "label_mask.npy")
    assert_refused(tmp_path, "read as uint32", dtype="uint32")


def test_headerless_npy_needs_a_dtype(tmp_path):
    assert_refused(w.raw(tmp_path / "a_input_ids.npy", DOCS), "Pass the one")


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("line", ["org/a|b|{width}", "Unknown Tokenizer|4|{width}", "gpt2", None])
def test_datatrove_width_comes_from_either_sidecar(tmp_path, dtype, index, line):
    docs = [doc.astype(dtype) for doc in DOCS]
    w.datatrove(tmp_path / "a.ds", docs, index=index, metadata=line)
    if index or line:
        assert assert_holds(tmp_path, docs, indexed=index).dtype == dtype
    else:
        assert_refused(tmp_path, "Pass the one")
        assert_holds(tmp_path, docs, indexed=False, dtype=dtype)


def test_datatrove_totals_logs_and_an_empty_last_shard_add_nothing(tmp_path):
    w.datatrove(tmp_path / "000_all.ds", DOCS, mask=MASK)
    (tmp_path / "logs" / "completions").mkdir(parents=True)
    for name in ("001_all.ds", "001_all.ds.index", "logs/completions/00000"):
        (tmp_path / name).touch()
    (tmp_path / "all.ds.metadata").write_text("gpt2|2\n100\n100 T")
    assert_holds(tmp_path, DOCS, mask=MASK)
    assert not st.open_corpus(tmp_path, mask=False).has_mask


def test_datatrove_sidecars_that_disagree_are_refused(tmp_path):
    docs = [doc.astype(np.uint32) for doc in DOCS]
    assert_refused(w.datatrove(tmp_path / "a.ds", docs, metadata="gpt2|2"), "implies")
    assert_refused(w.datatrove(tmp_path / "a.ds", docs, mask=MASK[1:]), r"\.loss is damaged")


def test_datatrove_merged_at_the_wrong_width_is_caught(tmp_path):
    halves = [w.joined(DOCS).astype(np.uint32).view(np.uint16)]
    assert_refused(w.datatrove(tmp_path / "a.ds", halves), "wider")


@pytest.mark.parametrize(("write", "suffix"), [(w.dolma, ".npy"), (w.datatrove, ".ds")])
def test_a_sidecar_shows_that_its_shard_is_short_or_missing(tmp_path, write, suffix):
    write(tmp_path / f"a{suffix}", DOCS)
    w.cut(write(tmp_path / f"b{suffix}", DOCS), 2)
    assert_refused(tmp_path, "damaged")
    (tmp_path / f"b{suffix}").unlink()
    assert_refused(tmp_path, "missing")


def test_one_lost_mask_among_several_is_refused(tmp_path):
    w.datatrove(tmp_path / "a.ds", DOCS, mask=MASK)
    w.datatrove(tmp_path / "b.ds", DOCS)
    assert_refused(tmp_path, r"a\.ds is a datatrove file with a mask and .*b\.ds")
    both = [tmp_path / "a.ds", tmp_path / "b.ds"]
    assert_holds(both, DOCS + DOCS, mask=np.r_[MASK, np.ones_like(MASK)])


def test_a_wrong_dtype_is_refused_even_if_no_csv_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(olmo, "EAGER_BYTES", 0)
    docs = w.documents(lengths=[10] * 400)
    w.dolma(tmp_path / "a.npy", docs)
    assert_refused(tmp_path, "narrower", dtype="uint32")
    assert_holds(tmp_path, docs, dtype="uint16")


def test_labels_saved_as_an_olmo_mask_are_refused(tmp_path):
    np.save(tmp_path / "input_ids.npy", np.arange(4))
    np.save(tmp_path / "label_mask.npy", np.array([-100, -100, 2, 3]))
    assert_refused(tmp_path, "with a 0 or 1 for each")


@pytest.mark.parametrize("names", [["attention_mask"], ["loss_mask"], ["labels", "attention_mask"]])
def test_a_tokenizers_other_arrays_are_a_question_and_never_tokens(tmp_path, names):
    tokens = np.arange(100, 160).reshape(3, 20)
    mask = np.arange(20) < np.array([[20], [4], [9]])
    np.save(tmp_path / "a_input_ids.npy", tokens)
    for name in names:
        np.save(tmp_path / f"a_{name}.npy", mask.astype(np.int64))
    for source in (tmp_path, tmp_path / "a_input_ids.npy"):
        assert_refused(source, rf"a_{names[0]}\.npy may say.*label_mask\.npy.*mask=False")
        assert_holds(source, tokens, indexed=False, mask_option=False)
    np.save(tmp_path / "a_label_mask.npy", mask.astype(np.int64))
    assert_holds(tmp_path, tokens, indexed=False, mask=mask.ravel())


@pytest.mark.parametrize("labels", [np.arange(1, 61).reshape(3, 20), np.arange(3)])
def test_shifted_labels_and_classes_beside_input_ids_are_a_question(tmp_path, labels):
    np.save(tmp_path / "input_ids.npy", np.arange(60).reshape(3, 20))
    np.save(tmp_path / "labels.npy", labels)
    assert_refused(tmp_path / "input_ids.npy", r"labels\.npy .*mask=False")
