"""Files from each format's own writer give what its own reader does."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from tests.cli.running import run_json
from tests.formats.checks import mask_of, tokens_of

FIXTURES = Path(__file__).resolve().parents[3] / "shared" / "fixtures"
NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))


def sha256(values, dtype="<i8"):
    return hashlib.sha256(values.astype(dtype).tobytes()).hexdigest()


@pytest.mark.parametrize("store", ["disk", "s3"])
@pytest.mark.parametrize("name", NAMES)
def test_fixture_gives_its_tokens_documents_and_mask_and_trains(name, store, request, tmp_path):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    folder, options = FIXTURES / name / "data", expected["needs"] | {"cache_dir": tmp_path}
    if store == "s3":
        s3 = request.getfixturevalue("s3")
        folder, options = s3.upload(folder), options | {"storage_options": s3.storage_options}
    first = expected["files"][0]

    whole = st.open_corpus(folder, **options)
    by_glob = st.open_corpus(f"{folder}/*{Path(first).suffix}", **options)
    single = st.open_corpus(f"{folder}/{first}", **options)

    tokens, mask = tokens_of(whole), mask_of(whole)
    assert sha256(tokens) == expected["sha256_int64_le"]
    assert [shard.url for shard in whole.shards] == [f"{folder}/{f}" for f in expected["files"]]
    assert (whole.shards[0].format, whole.dtype) == (expected["format"], expected["dtype"])
    assert whole.num_documents == expected["num_documents"]
    assert whole.stores_mask == ("loss_mask" in expected)
    if whole.num_documents is not None:
        assert sha256(whole.document_lengths()) == expected["sha256_document_lengths_int64_le"]
    if whole.stores_mask:
        assert sha256(mask, "u1") == expected["loss_mask"]["sha256_uint8"]

    assert by_glob.fingerprint == whole.fingerprint
    assert (by_glob.num_documents, by_glob.has_mask) == (whole.num_documents, whole.has_mask)
    assert (single.shards[0].documents is None) == (whole.num_documents is None)
    assert single.stores_mask == whole.stores_mask
    np.testing.assert_array_equal(tokens_of(single), tokens[: whole.shards[0].num_tokens])

    with st.Pipeline(st.windows(whole, 64), 32, shuffle=False, output="numpy") as pipeline:
        batches = list(pipeline)
    targets = np.concatenate([batch["targets"] for batch in batches]).ravel()
    assert len(targets) == (len(tokens) - 1) // 2048 * 2048
    np.testing.assert_array_equal(targets, tokens[1 : len(targets) + 1])
    if whole.has_mask:
        counted = np.concatenate([batch["loss_mask"] for batch in batches]).ravel()
        np.testing.assert_array_equal(counted, mask[1 : len(targets) + 1])


@pytest.mark.parametrize("name", NAMES)
def test_fixture_is_inspected_verified_and_converted(name, tmp_path):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    source = [FIXTURES / name / "data", *(f"--{k}={v}" for k, v in expected["needs"].items())]
    report = run_json("inspect", *source)
    for key in ("format", "dtype", "num_tokens", "num_documents"):
        assert report[key] == expected[key]
    assert run_json("verify", *source)["ok"]

    run_json("convert", *source, "-o", tmp_path / "copy")
    copy = st.open_corpus(tmp_path / "copy")
    assert sha256(tokens_of(copy)) == expected["sha256_int64_le"]
    assert copy.num_documents == expected["num_documents"]
    if copy.num_documents is not None:
        assert sha256(copy.document_lengths()) == expected["sha256_document_lengths_int64_le"]
    if "loss_mask" in expected:
        assert sha256(mask_of(copy), "u1") == expected["loss_mask"]["sha256_uint8"]
