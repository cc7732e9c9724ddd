"""Damaged headers and indexes give a `StreamtokError` or the right data, cheaply."""

import tracemalloc
from functools import partial
from importlib.metadata import version

import numpy as np
import pytest

import streamtok as st
from streamtok.storage import with_session
from tests.formats import writers as w

DOCS = w.documents(8, "int32")
TOKENS = w.joined(DOCS)
SHORT = [doc.astype(np.uint16) for doc in DOCS]
TRIALS = 24


def mds(folder, encodings, **options):
    return w.mds(folder, [{"tokens": DOCS, "id": [b"abc"] * len(DOCS)}], encodings, **options)


def table(name, folder, **options):
    return w.table(folder / name, {"tokens": DOCS}, **options)


# Each has a writer, and for each file how many leading bytes are structure and not bare tokens.
CASES = {
    "npy": (lambda folder: w.npy(folder / "a.npy", DOCS), {"a.npy": 128}),
    "llmc": (lambda folder: w.llmc(folder / "a.bin", SHORT), {"a.bin": 16}),
    "litpkds": (lambda folder: w.litpkds(folder / "a.bin", DOCS), {"a.bin": 24}),
    "megatron": (lambda folder: w.megatron(folder / "a", DOCS), {"a.idx": None, "a.bin": 0}),
    "fairseq": (lambda folder: w.megatron(folder / "a", DOCS, fairseq=True), {"a.idx": None}),
    "dolma": (lambda folder: w.dolma(folder / "a.npy", DOCS), {"a.csv.gz": None, "a.npy": 0}),
    "datatrove": (
        lambda folder: w.datatrove(folder / "a.ds", DOCS),
        {"a.ds.index": None, "a.ds.metadata": None, "a.ds": 0},
    ),
    "litdata": (partial(w.litdata, chunks=[DOCS]), {"index.json": None, "chunk-0-0.bin": 40}),
    "pytree": (partial(w.litdata, chunks=[DOCS], loader="PyTreeLoader"), {"chunk-0-0.bin": 44}),
    "litdata zstd": (
        partial(w.litdata, chunks=[DOCS], compression="zstd"),
        {"index.json": None, "chunk-0-0.zstd.bin": None},
    ),
    "mds": (
        partial(mds, encodings={"tokens": "ndarray"}),
        {"index.json": None, "shard.00000.mds": 40},
    ),
    "mds with text": (
        partial(mds, encodings={"id": "str", "tokens": "ndarray:int32"}),
        {"index.json": None, "shard.00000.mds": 40},
    ),
    "mds zstd": (
        partial(mds, encodings={"tokens": "ndarray"}, compression="zstd"),
        {"index.json": None, "shard.00000.mds.zstd": None},
    ),
    "parquet": (partial(table, "a.parquet"), {"a.parquet": 24}),
    "arrow stream": (partial(table, "a.arrow"), {"a.arrow": 160}),
    "arrow file": (partial(table, "a.arrow", kind="file"), {"a.arrow": 160}),
}


def damage(data, structure_bytes, generator):
    """Cut the data short, or overwrite some of its structure with noise or an enormous count."""
    how = generator.integers(4) if structure_bytes else 0
    if how == 0:
        return data[: generator.integers(len(data))]
    at = generator.integers(structure_bytes)
    patch = [
        bytes([data[at] ^ 1 << generator.integers(8)]),
        generator.bytes(2),
        b"\xff\xff\xff\x7f",
    ]
    patch = patch[how - 1][: structure_bytes - at]
    return data[:at] + patch + data[at + len(patch) :]


async def read_all(corpus, session):
    (shard,) = corpus.shards
    index = shard.documents
    ends = index and await index.ends(session, 0, index.num_documents)
    return await corpus.fetch(session, 0, corpus.num_tokens), ends


@pytest.mark.parametrize("case", CASES)
def test_damage_gives_an_error_or_the_right_tokens(tmp_path, case):
    write, structure = CASES[case]
    write(tmp_path)
    st.open_corpus(tmp_path)
    generator, refusals = np.random.default_rng(list(case.encode())), 0
    originals = {tmp_path / name: (tmp_path / name).read_bytes() for name in structure}
    tracemalloc.start()
    try:
        for trial in range(TRIALS):
            path, data = list(originals.items())[trial % len(originals)]
            size = structure[path.name]
            # A new file, as writes within one tick of the clock could pass for the same version.
            path.rename(tmp_path / f".{trial}")
            path.write_bytes(damage(data, len(data) if size is None else size, generator))
            try:
                tokens, ends = with_session(partial(read_all, st.open_corpus(tmp_path)))
            except st.StreamtokError:
                refusals += 1
            else:
                np.testing.assert_array_equal(tokens, TOKENS, f"trial {trial}")
                # An index with no checksum can be changed into another that is just as valid.
                assert ends is None or (ends[-1] == len(TOKENS) and (np.diff(ends) >= 0).all())
            path.write_bytes(data)
        # Before 27, pyarrow asks the file for any length that it is told. No page of it is touched.
        if case != "arrow file" or int(version("pyarrow").partition(".")[0]) >= 27:
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert refusals >= TRIALS // 4


@pytest.mark.parametrize("case", CASES)
def test_no_damage_to_a_files_start_makes_it_another_format(tmp_path, case):
    write, structure = CASES[case]
    write(tmp_path)
    whole = st.open_corpus(tmp_path)
    for name in (name for name, size in structure.items() if size != 0):
        data = (tmp_path / name).read_bytes()
        for at in range(8):
            (tmp_path / name).rename(tmp_path / f".{name}{at}")
            (tmp_path / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            try:
                corpus = st.open_corpus(tmp_path, dtype=whole.dtype)
            except st.DataError:
                continue
            assert corpus.shards[0].format == whole.shards[0].format
            assert (corpus.num_tokens, corpus.num_documents) == (len(TOKENS), whole.num_documents)
        (tmp_path / name).write_bytes(data)


@pytest.mark.parametrize("state", ['{"_data_files": [{"filen', '{"_data_filer": []}'])
def test_a_damaged_list_does_not_give_way_to_the_order_of_names(tmp_path, state):
    files = [table(name, tmp_path) for name in ("a.arrow", "b.arrow")]
    (tmp_path / "state.json").write_text(state)
    with pytest.raises(st.DataError, match=r"state\.json .*pass a list"):
        st.open_corpus(tmp_path)
    assert st.open_corpus(files).num_tokens == 2 * len(TOKENS)
