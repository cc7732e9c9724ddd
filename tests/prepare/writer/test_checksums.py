"""Every read of what we wrote is checked."""

import os
import shutil

import numpy as np
import pytest

import streamtok as st
from streamtok.formats.support import checksums
from tests.prepare.writer.helpers import mask_of

TOKENS = np.arange(300_000) % 50_000


def write(folder, tokens=TOKENS, **options):
    documents = enumerate(np.split(tokens, 3000))
    records = ({"tokens": ids, "loss_mask": ids % 2, "id": n} for n, ids in documents)
    st.write(folder, records, dtype="uint16", keep=["id"], **options)


def flip(path, at):
    """Change one bit, as a disk does: the file keeps its time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def read_all(corpus):
    return (
        corpus.read(0, len(corpus)),
        mask_of(corpus),
        corpus.document_lengths(),
        corpus.column("id"),
    )


@pytest.mark.parametrize(
    ("kind", "at"),
    [("bin", 8200), ("bin", -1), ("mask", 5000), ("idx", 20_001), ("columns", 9), ("crc", 9)],
)
def test_a_flipped_bit_in_any_file_is_an_error(tmp_path, kind, at):
    write(tmp_path)
    flip(tmp_path / f"train_00000.{kind}", at)
    with pytest.raises(st.DataError, match=rf"train_00000\.{kind}.* again"):
        read_all(st.open_corpus(tmp_path))


@pytest.mark.parametrize("from_bucket", [False, True])
def test_a_flipped_bit_is_not_trained_on(tmp_path, request, from_bucket):
    st.write(tmp_path, TOKENS, dtype="uint16")
    flip(tmp_path / "train_00000.bin", 10_000)
    source, options = tmp_path, None
    if from_bucket:
        s3 = request.getfixturevalue("s3")
        source, options = s3.upload(tmp_path), s3.storage_options
    rows = st.windows(st.open_corpus(source, storage_options=options), 1000)
    with pytest.raises(st.DataError, match="bytes 8,192 to 12,288 do not match"):
        list(st.Pipeline(rows, 1, output="numpy"))


def test_reads_may_start_and_stop_anywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_PAGE_SPANS", 2)
    write(tmp_path)
    corpus = st.open_corpus(tmp_path)
    for start, stop in [(0, 1), (2047, 2049), (2048, 4096), (4095, 20_000), (299_999, 300_000)]:
        assert corpus.read(start, stop).tolist() == TOKENS[start:stop].tolist()


def test_files_may_be_touched_or_copied_again_but_not_replaced_by_another_corpus(tmp_path):
    write(tmp_path / "a")
    corpus = st.open_corpus(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    for path in (tmp_path / "b").iterdir():
        path.replace(tmp_path / "a" / path.name)
    pipeline = st.Pipeline(st.windows(corpus, 1000), 10, shuffle=False, output="numpy")
    assert next(iter(pipeline))["inputs"].ravel().tolist() == TOKENS[:10_000].tolist()
    assert read_all(corpus)[3].tolist() == [*range(3000)]
    write(tmp_path / "a", TOKENS[::-1], overwrite=True)
    with pytest.raises(st.DataError, match="was replaced"):
        corpus.read(0, 1)


def test_shards_that_lost_their_manifest_are_not_read_unchecked_unasked(tmp_path):
    st.write(tmp_path, [{"tokens": TOKENS, "id": 1}], dtype="uint16", keep=["id"])
    (tmp_path / "train.streamtok.json").unlink()
    for source in (tmp_path, tmp_path / "*.bin", tmp_path / "train_00000.bin"):
        with pytest.raises(st.DataError, match=r"manifest .* is missing.* delete the \.crc"):
            st.open_corpus(source)
    (tmp_path / "train_00000.crc").unlink()
    assert st.open_corpus(tmp_path).num_tokens == len(TOKENS)
