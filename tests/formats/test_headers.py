"""Formats that are one file with a header: .npy, llm.c and lit-gpt."""

import struct
from functools import partial

import numpy as np
import pytest

import streamtok as st
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused, mask_of

DOCS = w.documents()


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", ">u2", "<u4", ">i4", "<i8", "<u8"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_of_any_integer_type_byte_order_and_version(tmp_path, dtype, version):
    docs = w.documents(dtype=dtype)
    with open(tmp_path / "shard.bin", "wb") as file:
        np.lib.format.write_array(file, w.joined(docs).astype(dtype), version)
    assert assert_holds(tmp_path, docs, indexed=False).dtype.isnative


@pytest.mark.parametrize("header_bytes", [70, 4086])
def test_npy_header_may_have_any_length(tmp_path, header_bytes):
    header = "{'descr': '<u2', 'fortran_order': False, 'shape': (5,), }".ljust(header_bytes - 1)
    tokens = np.arange(5, dtype="<u2")
    start = b"\x93NUMPY\1\0" + struct.pack("<H", header_bytes)
    (tmp_path / "a.npy").write_bytes(start + f"{header}\n".encode() + tokens.tobytes())
    assert_holds(tmp_path, [tokens], indexed=False)


@pytest.mark.parametrize("shape", [(6, 10), (2, 3, 10), (60, 1)])
def test_npy_rows_are_joined_and_are_not_documents(tmp_path, shape):
    np.save(tmp_path / "a.npy", np.arange(60).reshape(shape))
    assert_holds(tmp_path, [np.arange(60)], indexed=False)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.asfortranarray(np.arange(60).reshape(6, 10)), "Fortran order"),
        (np.ones(9, np.float32), "tokens are integers"),
        (np.ones(9, bool), "tokens are integers"),
        (np.array([[1], [2, 3]], object), "tokens are integers"),
        (np.ones(9, [("id", "<u2")]), "tokens are integers"),
        (np.array(7), "one or more dimensions"),
    ],
)
def test_npy_that_is_not_plain_tokens_is_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    assert_refused(tmp_path, message, dtype="uint16")


def test_npy_header_is_never_evaluated(tmp_path):
    header = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header)
    assert_refused(tmp_path, "damaged")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_llmc_header_is_not_read_as_tokens_even_given_a_dtype(tmp_path, dtype):
    docs = w.documents(dtype=dtype)
    assert_holds(w.llmc(tmp_path / "a.bin", docs), docs, indexed=False, dtype=dtype)


@pytest.mark.parametrize("magic", [20240522, 20240326, 20240803, 20240327, 20240527, 20240328])
def test_other_llmc_files_are_refused(tmp_path, magic):
    w.overwrite(w.llmc(tmp_path / "a.bin", DOCS), 0, struct.pack("<i", magic))
    assert_refused(tmp_path, "not of tokens", dtype="uint16")


def test_each_litpkds_file_has_its_own_dtype(tmp_path):
    wide = [np.arange(100_000, 100_050, dtype=np.int32)]
    w.litpkds(tmp_path / "p_2_0000000000.bin", DOCS)
    w.litpkds(tmp_path / "p_10_0000000000.bin", wide)
    assert_holds(tmp_path, DOCS + wide, indexed=False)


@pytest.mark.parametrize(("real", "filling"), [(900, 16), (5, 2_200_000), (0, 300), (300_000, 99)])
def test_litpkds_filling_keeps_its_place_and_is_not_trained_on(tmp_path, real, filling):
    text = (3 + np.arange(real) % 999).astype(np.uint16)
    whole, last = np.r_[text[:99], [7] * 20].astype(np.uint16), np.pad(text, (0, filling))
    files = [
        w.litpkds(tmp_path / f"p_{n:010}.bin", [tokens]) for n, tokens in enumerate([whole, last])
    ]
    mask = np.arange(len(whole) + len(last)) < len(whole) + real + (real > 0)
    corpus = assert_holds(tmp_path, [whole, last], indexed=False, mask=mask)
    batches = list(st.Pipeline(st.windows(corpus, 1), 100_000, shuffle=False, last_batch="keep"))
    np.testing.assert_array_equal(np.concatenate([b["loss_mask"][:, 0] for b in batches]), mask[1:])
    assert mask_of(st.open_corpus(files[::-1])).sum() == mask.sum()
    assert_holds(tmp_path, [whole, last], indexed=False, mask_option=False)


def test_litpkds_that_ends_in_a_few_equal_tokens_has_no_filling(tmp_path):
    docs = [*DOCS, np.full(5, 2, np.uint16)]
    assert_holds(w.litpkds(tmp_path / "p_0000000000.bin", docs), docs, indexed=False)


@pytest.mark.parametrize("cut", [st.windows, partial(st.packed, pad_id=0)])
def test_a_run_that_trained_on_litpkds_filling_resumes_onto_its_rows(tmp_path, cut):
    w.litpkds(tmp_path / "p_0000000000.bin", [*DOCS, np.full(100, 2, np.uint16)])
    before, now = (
        st.Pipeline(cut(st.open_corpus(tmp_path, eos_id=2, mask=mask), 8), 2)
        for mask in (False, None)
    )
    before.seek(3)
    now.load_state_dict(before.state_dict())
    assert [b["inputs"].tolist() for b in now] == [b["inputs"].tolist() for b in before]


@pytest.mark.parametrize("code", [6, 7])
def test_litpkds_of_floats_is_refused(tmp_path, code):
    assert_refused(w.litpkds(tmp_path / "a.bin", DOCS, code), "floating-point")


@pytest.mark.parametrize("write", [w.npy, w.llmc, w.litpkds])
@pytest.mark.parametrize("fault", ["short", "long", "version"])
def test_a_header_that_fails_its_checks_is_never_read_as_raw(tmp_path, write, fault):
    path = write(tmp_path / "a.npy", DOCS)
    if fault == "short":
        w.cut(path, 2)
    else:
        w.overwrite(path, path.stat().st_size if fault == "long" else 7, b"\5\5")
    assert_refused(path, "damaged", dtype="uint16")


@pytest.mark.parametrize("write", [w.npy, w.llmc, w.litpkds])
def test_a_header_is_recognised_without_its_magic(tmp_path, write):
    w.overwrite(write(tmp_path / "a.npy", DOCS), 0, b"\1")
    assert_refused(tmp_path, "damaged", dtype="uint16")
