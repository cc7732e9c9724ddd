"""MDS and LitData."""

import json
import pickle
import shutil

import numpy as np
import pytest

import streamtok as st
from streamtok.formats.support import indexes
from streamtok.storage import with_session
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused, tokens_of
from tests.support.http_server import HttpServer

DOCS = w.documents(dtype="int32")
HALVES = [DOCS[:6], DOCS[6:]]
INT32 = {"tokens": "ndarray:int32"}


def mds(folder, shards=HALVES, **options):
    return w.mds(folder, [{"tokens": docs} for docs in shards], INT32, **options)


def litdata(folder, shards=HALVES, **options):
    return w.litdata(folder, shards, **options)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64"])
@pytest.mark.parametrize("encoding", ["bytes", "ndarray", "ndarray:{}"])
def test_mds_shape_prefixes_of_every_size_are_read_with_no_disk(tmp_path, encoding, dtype):
    docs = w.documents(dtype=dtype, lengths=[1, 255, 256, 257, 65_535, 65_536, 3])
    numbers = [bytes(8)] * len(docs)
    columns = {"a": "int", "tokens": encoding.format(dtype), "z": "int"}
    w.mds(tmp_path / "data", [{"a": numbers, "tokens": docs, "z": numbers}], columns)
    given = dtype if encoding == "bytes" else None
    assert_holds(tmp_path / "data", docs, dtype=given, cache_dir=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("other", [None, "str", "pkl"])
@pytest.mark.parametrize("encoding", ["ndarray:int32", "ndarray", "ndarray:int32:2,50"])
def test_mds_other_columns_are_skipped(tmp_path, encoding, other):
    docs = w.documents(dtype="int32", lengths=[100] * 5)
    shard = {"input_ids": [doc.reshape(2, 50) for doc in docs]}
    shard["body"] = [b"x" * size for size in (0, 5, 100_000, 1, 70_000)]
    w.mds(tmp_path / "data", [shard], {"input_ids": encoding} | ({"body": other} if other else {}))
    assert_holds(tmp_path / "data", docs, cache_dir=tmp_path / "cache")
    assert (tmp_path / "cache").exists() == bool(other or encoding.count(":") < 2)


def test_mds_beside_text_has_the_fingerprint_that_it_had_when_read_in_place(tmp_path):
    w.mds(tmp_path, [{"text": [b"abc"] * len(DOCS), "tokens": DOCS}], INT32 | {"text": "str"})
    assert st.open_corpus(tmp_path).fingerprint == {
        "num_tokens": 316,
        "sample": "e52a86dcbccaf88e",
        "layout": "63c7f59731f4ca9b",
        "heads": "1aa4efdfc5b3125a",
        "shards": "041b4380883af97d",
        "order": "041b4380883af97d",
    }


def test_mds_bytes_need_the_right_dtype_and_may_be_empty(tmp_path):
    docs = w.documents(dtype="int64", lengths=[0, 64, 0, 0, 64, 0])
    w.mds(tmp_path, [{"tokens": docs}], {"tokens": "bytes"})
    assert_holds(tmp_path, docs, dtype="int64")
    assert_refused(tmp_path, 'dtype="int64"')
    assert_refused(tmp_path, 'wider.*probably "int64"', dtype="int32")
    w.mds(tmp_path, [{"tokens": [doc.astype(np.int32) for doc in docs]}], {"tokens": "bytes"})
    assert_refused(tmp_path, "narrower", dtype="int64")


def test_mds_sample_of_another_dtype_is_an_error(tmp_path):
    docs = [np.arange(8, dtype=np.uint16), np.arange(8, dtype=np.uint32)]
    assert_refused(
        w.mds(tmp_path, [{"tokens": docs}], {"tokens": "ndarray"}), "not the flat uint16"
    )


@pytest.mark.parametrize("codec", ["zstd", "zstd:7", "gz", "bz2:9", "br", "snappy"])
@pytest.mark.parametrize("keep_raw", [False, True])
def test_mds_in_every_compression_is_read_once(tmp_path, codec, keep_raw):
    mds(tmp_path / "data", compression=codec, keep_raw=keep_raw)
    assert_holds(tmp_path / "data", DOCS, cache_dir=tmp_path / "cache")
    assert (tmp_path / "cache").exists() != keep_raw


@pytest.mark.parametrize("codec", ["br", "snappy"])
@pytest.mark.parametrize("size", [0, 300, 1 << 60])
def test_a_false_unpacked_size_gives_no_other_tokens(tmp_path, codec, size):
    index = mds(tmp_path, compression=codec) / "index.json"
    w.edit_json(index, lambda content: content["shards"][0]["raw_data"].update(bytes=size))
    if size <= 300:
        assert_refused(tmp_path, "cannot be decoded")
    else:
        assert_holds(tmp_path, DOCS)


@pytest.mark.parametrize("compression", [None, "gz"])
@pytest.mark.parametrize(
    "fields",
    [
        {"samples": 1 << 40},
        {"samples": 5},
        {"column_sizes": [1 << 40]},
        {"column_encodings": ["ndarray:int16"]},
        {
            "column_names": ["tokens"] * 2,
            "column_encodings": ["ndarray:int32"] * 2,
            "column_sizes": [None] * 2,
        },
    ],
)
def test_an_index_that_misdescribes_a_shard_is_refused(tmp_path, compression, fields):
    index = mds(tmp_path, compression=compression) / "index.json"
    w.edit_json(index, lambda content: content["shards"][0].update(fields))
    assert_refused(tmp_path, "damaged")


@pytest.mark.parametrize("compression", [None, "gz"])
@pytest.mark.parametrize("named", ["uint8", "uint32"])
def test_mds_of_fixed_shape_must_fill_its_column(tmp_path, compression, named):
    shard = {"tokens": w.documents(lengths=[64] * 3)}
    w.mds(tmp_path, [shard], {"tokens": "ndarray:uint16:64"}, compression=compression)
    fields = {"column_encodings": [f"ndarray:{named}:64"]}
    w.edit_json(tmp_path / "index.json", lambda content: content["shards"][0].update(fields))
    assert_refused(tmp_path, r"index\.json is damaged.*takes 128 bytes")


@pytest.mark.parametrize("encoding", ["ndarray:int32", "ndarray"])
def test_mds_labels_become_the_mask_and_padding_is_left_out(tmp_path, encoding):
    def padded(rows):
        return [np.pad(row, (0, 64 - len(row))) for row in rows]

    shard = {
        "input_ids": padded(DOCS),
        "labels": padded(np.where(doc % 2, doc, -100) for doc in DOCS),
        "attention_mask": padded(np.ones(len(doc), np.int8) for doc in DOCS),
    }
    columns = {"input_ids": "ndarray:int32", "labels": encoding, "attention_mask": "ndarray"}
    assert_holds(w.mds(tmp_path, [shard], columns), DOCS, mask=w.joined(DOCS) % 2)


def test_mds_masks_stored_as_bytes_have_the_dtype_that_is_given(tmp_path):
    labels = [np.where(doc % 2, doc, -100) for doc in DOCS]
    w.mds(tmp_path, [{"tokens": DOCS, "labels": labels}], {"tokens": "bytes", "labels": "bytes"})
    assert_holds(tmp_path, DOCS, mask=w.joined(DOCS) % 2, dtype="int32")
    wider = [row.astype(np.int64) for row in labels]
    w.mds(tmp_path, [{"tokens": DOCS, "labels": wider}], INT32 | {"labels": "bytes"})
    assert_refused(tmp_path, "'labels' as bytes")
    assert_refused(tmp_path, "other lengths", dtype="int32")
    assert_holds(tmp_path, DOCS, mask_option=False)


@pytest.mark.parametrize("name", ["tokens", "labels"])
def test_mds_pickles_are_refused_not_loaded_or_passed_over(tmp_path, name):
    shard = {"tokens": DOCS} | {name: [pickle.dumps(doc) for doc in DOCS]}
    assert_refused(w.mds(tmp_path, [shard], INT32 | {name: "pkl"}), "nothing is unpickled")


@pytest.mark.parametrize("format", ["json", "csv", "tsv", "xsv"])
def test_mosaic_text_formats_are_refused(tmp_path, format):
    w.edit_json(mds(tmp_path) / "index.json", lambda c: c["shards"][0].update(format=format))
    assert_refused(tmp_path, "holds text")


@pytest.mark.parametrize("keep_inner", [True, False])
def test_merged_mds_is_read_once_in_the_outer_order(tmp_path, keep_inner):
    shards = []
    for name, docs in zip("ba", HALVES, strict=True):
        index = mds(tmp_path / name, [docs]) / "index.json"
        shards += json.loads(index.read_text())["shards"]
        shards[-1]["raw_data"]["basename"] = f"{name}/shard.00000.mds"
        if not keep_inner:
            index.unlink()
    (tmp_path / "index.json").write_text(json.dumps({"version": 2, "shards": shards}))
    for source in ("", "*/*.mds", "index.json"):
        assert_holds(tmp_path / source, DOCS)


def test_mds_tables_are_bounded_and_stay_out_of_pickles(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "MAX_KEPT_BYTES", 100_000)
    docs = list(np.arange(4000, dtype=np.int32).reshape(-1, 2))
    corpus = st.open_corpus(mds(tmp_path, [docs] * 8))

    async def read_all(session):
        tokens = await corpus.fetch(session, 0, corpus.num_tokens)
        return tokens, sum(table.nbytes for table in indexes._kept[session].tables.values())

    tokens, kept_bytes = with_session(read_all)
    np.testing.assert_array_equal(tokens, w.joined(docs * 8))
    assert 0 < kept_bytes <= 100_000
    assert len(pickle.dumps(corpus)) < 10_000


@pytest.mark.parametrize("dtype", w.LITDATA_ARRAYS)
@pytest.mark.parametrize("loader", ["TokensLoader", "PyTreeLoader", None])
def test_litdata_of_every_dtype_and_loader(tmp_path, dtype, loader):
    chunks = [w.documents(dtype=dtype, lengths=lengths) for lengths in ([9, 0, 30], [0, 5])]
    assert_holds(litdata(tmp_path, chunks, loader=loader), chunks[0] + chunks[1])


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (11, "u1"),
        (12, "i1"),
        (13, "i2"),
        (14, "i2"),
        (15, "i4"),
        (17, "i8"),
        (18, "i8"),
        (20, "u2"),
    ],
)
def test_litdata_tensor_codes(tmp_path, code, dtype):
    docs = w.documents(dtype=dtype)
    litdata(tmp_path, [docs], data_format=[f"no_header_tensor:{code}"])
    assert assert_holds(tmp_path, docs).dtype == dtype


@pytest.mark.parametrize("loader", ["TokensLoader", "PyTreeLoader"])
@pytest.mark.parametrize("compression", ["zstd", "zstd:4"])
def test_compressed_litdata(tmp_path, loader, compression):
    assert_holds(litdata(tmp_path, loader=loader, compression=compression), DOCS)


def test_old_litdata_that_counts_no_tokens_has_size_prefixes(tmp_path):
    litdata(tmp_path, loader="PyTreeLoader")
    w.edit_json(tmp_path / "index.json", lambda content: content["config"].pop("item_loader"))
    assert_holds(tmp_path, DOCS)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_litdata_items_of_mixed_widths_are_refused(tmp_path, compression):
    litdata(tmp_path, [[DOCS[0].astype(np.int64), *DOCS]], compression=compression)
    assert_refused(tmp_path, "several dtypes|not a whole array of int64")


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize(
    ("first", "rest", "how"), [("uint16", "int64", "wider"), ("uint32", "uint16", "narrower")]
)
def test_litdata_that_counts_no_tokens_is_checked_by_a_sample(
    tmp_path, compression, first, rest, how
):
    docs = w.documents(dtype=first, lengths=[8]) + w.documents(dtype=rest, lengths=[200] * 5)
    form = f"no_header_numpy:{w.LITDATA_ARRAYS.index(first)}"
    litdata(tmp_path, [docs], loader="PyTreeLoader", compression=compression, data_format=[form])
    assert_refused(tmp_path, f"{how}.*index.json")
    assert st.open_corpus(tmp_path, check_dtype=False).num_documents == len(docs)


@pytest.mark.parametrize(
    "config",
    [
        {"encryption": {"algorithm": "fernet"}},
        {"compression_level": "batch"},
        {"compression_level": "sample"},
        {"data_format": ["no_header_numpy:2", "int"]},
        {"data_format": ["pickle"]},
        {"data_format": ["no_header_tensor:1"]},
        {"loader": "ParquetLoader"},
    ],
)
def test_litdata_that_is_not_plain_tokens_is_refused(tmp_path, config):
    assert_refused(litdata(tmp_path, **config), "TokensLoader", dtype="int32")


@pytest.mark.parametrize("write", [mds, litdata])
class TestLists:
    def shards(self, folder):
        return sorted(path for path in folder.iterdir() if path.suffix != ".json")

    def test_order_is_the_lists_unless_files_are_named(self, tmp_path, write):
        index = write(tmp_path) / "index.json"
        w.edit_json(index, lambda content: (content.get("shards") or content["chunks"]).reverse())
        for source in (tmp_path, tmp_path / "*0*", index):
            assert_holds(source, HALVES[1] + HALVES[0])
        assert_holds(self.shards(tmp_path), DOCS)

    def test_a_missing_shard_is_refused_unless_the_rest_are_named(self, tmp_path, write):
        first, second = self.shards(write(tmp_path))
        second.unlink()
        assert_refused(tmp_path, f"{second.name}, which is missing")
        assert_holds(first, HALVES[0])

    def test_an_unlisted_shard_is_never_read_as_raw(self, tmp_path, write):
        first, _ = self.shards(write(tmp_path))
        shutil.copy(first, tmp_path / first.name.replace("0.", "7."))
        assert_refused(tmp_path, "no readable index.json", dtype="int32")
        (tmp_path / "index.json").unlink()
        assert_refused(first, "no readable index.json", dtype="int32")

    def test_a_list_cannot_name_files_outside_its_folder(self, tmp_path, write):
        index, name = write(tmp_path) / "index.json", self.shards(tmp_path)[0].name
        index.write_text(index.read_text().replace(name, f"../{name}"))
        assert_refused(tmp_path, "outside its folder")

    def test_the_list_stands_for_the_dataset_where_nothing_can_be_listed(self, tmp_path, write):
        with HttpServer(write(tmp_path)) as server:
            corpus = st.open_corpus(f"{server.endpoint}/index.json")
            np.testing.assert_array_equal(tokens_of(corpus), w.joined(DOCS))

    def test_split_picks_a_subfolder_and_its_list(self, tmp_path, write):
        write(tmp_path / "train", HALVES[:1])
        write(tmp_path / "val", HALVES[1:])
        assert_holds(tmp_path, HALVES[1], split="val")


def test_a_pattern_that_finds_a_merged_index_and_its_parts_is_refused(tmp_path):
    w.mds(tmp_path / "a", [{"tokens": w.documents()}], {"tokens": "ndarray:uint16"})
    merged = (tmp_path / "a" / "index.json").read_text().replace('"shard.', '"a/shard.')
    (tmp_path / "index.json").write_text(merged)
    assert_refused(tmp_path / "**" / "index.json", "twice")
    assert_holds(tmp_path, w.documents())


def test_the_parts_of_a_merged_dataset_do_not_stand_in_for_its_damaged_index(tmp_path):
    mds(tmp_path / "a")
    (tmp_path / "index.json").write_text('{"version": 2, "shar')
    assert_refused(tmp_path, r"index\.json is damaged")
