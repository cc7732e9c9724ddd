import bz2
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pytest
import zstandard

import streamtok as st
from streamtok.prepare.tokenizing import documents, job, readers
from streamtok.prepare.tokenizing.engines import MismatchError
from tests.cli.running import error_of, run, run_json
from tests.prepare.tokenizing.helpers import BYTES, jsonl, lines_of, parquet, texts_in
from tests.prepare.writer.helpers import contents

TEXTS = ['Café, "au"; lait', " two\nlines\u2028", "日本語 🙂"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
BOM = b"\xef\xbb\xbf"


def table(delimiter, texts=TEXTS):
    cells = (text.replace('"', '""') for text in texts)
    rows = [f"id{delimiter}text", *(f'{n}{delimiter}"{cell}"' for n, cell in enumerate(cells))]
    return "\r\n".join(rows).encode() + b"\r\n"


def arrow(new):
    sink, records = pa.BufferOutputStream(), pa.Table.from_pylist(RECORDS)
    with new(sink, records.schema) as writer:
        writer.write_table(records, 2)
    return sink.getvalue().to_pybytes()


def zipped(data, names=("a.jsonl", "__MACOSX/._a.jsonl")):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return sink.getvalue()


def long_zstd(data):
    settings = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return stream.compress(data) + stream.flush()


def joined(compress):
    return compress(jsonl(TEXTS[:1])) + compress(jsonl(TEXTS[1:]))


FILES = {
    "plain.jsonl": jsonl(TEXTS),
    "windows.JSONL": BOM + jsonl(TEXTS).replace(b"\n", b"\r\n \r\n").rstrip(),
    "with_empty.json": jsonl(["", None, float("nan"), *TEXTS]),
    "cat.jsonl": joined(lambda data: BOM + data.rstrip()),
    "array.json": json.dumps(RECORDS).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "pretty.json": BOM + json.dumps(RECORDS, indent=2, ensure_ascii=False).encode(),
    "objects.jsonl": "\n".join(json.dumps(each, indent=1) for each in RECORDS).encode(),
    "arrays.json": (json.dumps(RECORDS[:1]) + "[]\n" + json.dumps(RECORDS[1:])).encode(),
    "comma.csv": BOM + table(","),
    "semicolon.csv": b"\r\n" + table(";") + b";\r\n",
    "sep.csv": BOM + b"sep=;\r\nA title, and more;\r\n" + table(";"),
    "title.csv": b'"A title\r\nof two lines",\r\nExported,today\r\n,\r\n' + table(","),
    "title.tsv": b'The "best" texts\r\n' + table("\t"),
    "typed.csv": table(", ").replace(b"text", b"Text"),
    "commas_in_a_name.csv": table(";").replace(b"id", b"price, net, EUR"),
    "commas_in_a_name.tsv": table("\t").replace(b"id", b"name, first, last"),
    "tabs.tsv": table("\t"),
    "cat.csv": BOM + table(",", TEXTS[:1]) + BOM + table(",", TEXTS[1:]),
    "table.parquet": parquet([*TEXTS, None]),
    "binary.parquet": parquet([text.encode() for text in TEXTS]),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.feather": arrow(pa.ipc.new_file),
    "a.json.gz": joined(gzip.compress),
    "a.jsonl.bz2": joined(bz2.compress),
    "a.jsonl.xz": joined(lzma.compress),
    "a.jsonl.zst": joined(long_zstd),
    "a.csv.xz": lzma.compress(table(",")),
    "a.arrow.bz2": bz2.compress(arrow(pa.ipc.new_stream)),
    "a.feather.xz": lzma.compress(arrow(pa.ipc.new_file)),
    "a.jsonl.zip": zipped(jsonl(TEXTS)),
    "a.parquet.gz": gzip.compress(parquet(TEXTS)),
    "pandas.parquet.gzip": parquet(TEXTS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_documents_whole_or_in_parts(save, out, name, monkeypatch):
    source = save(name, FILES[name])
    whole = st.tokenize(source, out, tokenizer="bytes")
    assert texts_in(out) == TEXTS
    monkeypatch.setattr(readers, "READ_SIZE", 5)
    for number in (2, 0, 3, 1):
        shared = st.tokenize(source, out / "parts", tokenizer="bytes", part=(number, 4))
    assert texts_in(out / "parts") == TEXTS
    assert (shared.num_records, shared.left_out) == (whole.num_records, whole.left_out)
    assert whole.num_records == len(TEXTS) + sum(whole.left_out.values())


def test_in_a_table_of_one_column_a_comma_is_text(save, out):
    st.tokenize(save("a.csv", b'text\none, two\n"a ""b"""\n'), out, tokenizer="bytes")
    assert texts_in(out) == ["one, two", 'a "b"']


def test_a_row_with_a_nul_can_be_skipped(save, out):
    source = save("a.csv", table(",", ["a", "b\0", "c"]))
    assert "line 3, has a NUL" in error_of("tokenize", source, "-o", out, *BYTES)
    assert st.tokenize(source, out, tokenizer="bytes", skip_bad=True).left_out == {"bad": 1}
    assert texts_in(out) == ["a", "c"]


def test_a_text_file_is_one_document_or_one_for_each_line(save, out):
    command = ("tokenize", save("book.txt", BOM + b"one\r\n\r\n" + BOM + b" two\r\n"), "-o", out)
    run(*command, *BYTES)
    assert texts_in(out) == ["one\n\n two\n"]
    run(*command, *BYTES, "--per-line", "--overwrite")
    assert texts_in(out) == ["one", " two"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "é"), ("a.jsonl", '{"text": "é"}'), ("a.json", '["é"]'), ("a.csv", "text\né")],
)
def test_another_encoding_is_asked_for_and_then_read(save, out, name, text, encoding):
    command = ("tokenize", save(name, text.encode(encoding)), "-o", out, *BYTES)
    assert "--encoding" in error_of(*command)
    run(*command, "--encoding", encoding)
    assert texts_in(out) == ["é"]


BAD_FILES = {
    "cut.jsonl": (b'{"text": "a"}\n\n{"text": "b', "line 3, is not JSON"),
    "field.jsonl": (b'{"text": "a"}\n{"body": "b"}', "line 2, has no field 'text', only body"),
    "number.json": (b'[{"text": "a"},\n {"text": 7}]', "line 2, has 7 as 'text', not text"),
    "cut.json": (b'[{"text": "a"},\n {"text": "b"}\n', "not JSON from line 3"),
    "broken.json": (b'[{"text": "a"},\n {"text":\n b}]', "not JSON from line 2"),
    "nested.json": (
        b'[\n["question", "answer"]]',
        "has a bracket where a record should be, in line 2",
    ),
    "joined.csv": (b"id,text\n1,a\nid,url,text\n2,b.org,b\n", "line 3, has 3 cells"),
    "half.jsonl": (rb'{"text": "\ud83d"}', "line 1, has half of a"),
    "latin.txt": (b"a\n" * 600_000 + b"caf\xe9", "has bytes that are not text"),
    "cells.csv": (b'id,text\n1,"a\nb"\n2,c,d\n', "line 4, has 3 cells"),
    "quote.csv": (b'id,text\n1,"a\n2,b\n', "is no table from line 2"),
    "other.csv": (b"id;body\n1;a\n", "starts with id, body"),
    "twice.csv": (b"text,text\na,b\n", "column once"),
    "title.csv": (b"A title\n\nid,text\n1,a,b\n", "line 4, has 3 cells"),
    "reordered.csv": (b"id,text,\n1,a,\ntext,id\nb,2\n", "columns in another order"),
    "wide.txt": ("a b".encode("utf-16-le"), "has bytes that are not text"),
    "number.parquet": (parquet([1, 2]), "row 1, has 1 as"),
    "cut.parquet": (parquet(TEXTS)[:-9], "Check that it is whole"),
    "cut.txt.gz": (gzip.compress(b"text")[:-9], "Check that it is whole"),
    "cut.jsonl.zst": (zstandard.compress(jsonl(TEXTS))[:-9], "Check that it is whole"),
    "two.txt.zip": (zipped(b"a", ["a.txt", "b.txt"]), "holds 2 files"),
    "a.tar": (b"a", "Unpack an archive first"),
    "data.dat": (b"a,b", "--format"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_input_is_refused_by_file_and_line_and_leaves_nothing(save, out, name):
    data, message = BAD_FILES[name]
    error = error_of("tokenize", save(name, data), "-o", out, *BYTES)
    assert name in error
    assert message in error
    assert not out.exists() or contents(out) == {}


@pytest.mark.parametrize("data", [jsonl(["8 chars.", "nine char"]), b'["a",\n"' + b"b" * 99])
def test_a_record_over_the_limit_is_refused(save, out, monkeypatch, data):
    monkeypatch.setattr(readers, "MAX_RECORD_BYTES", 21)
    source = save("a.json", data)
    assert "over 21 bytes" in error_of("tokenize", source, "-o", out, *BYTES)


@pytest.mark.parametrize("parts", [[()], [("--part", "0/2"), ("--part", "1/2")]])
def test_bad_records_are_listed_by_their_lines_on_request(save, out, parts):
    source = save("a.jsonl", b'{"te\n' + jsonl(["one", "", "two"]) + b'{"text": 1}\n')
    for part in parts:
        report = run_json("tokenize", source, "-o", out, *BYTES, "--skip-bad", *part)
    assert texts_in(out) == ["one", "two"]
    assert (report["num_records"], report["left_out"]) == (5, {"bad": 2, "empty": 1})
    listed = b"".join((out / name).read_bytes() for name in report["skipped_lists"])
    assert [json.loads(line)["line"] for line in listed.splitlines()] == [1, 5]
    run("tokenize", save("b.txt", b"b"), "-o", out, *BYTES, "--overwrite")
    assert not [*out.glob("*skipped*")]


def test_fields_may_be_nested_joined_and_kept(save, out):
    records = [
        {"id": "a", "title": "One", "doc": {"text": "first", "score": 0.5}},
        {"id": "b", "title": None, "doc": {"text": None, "score": 1}},
        {"id": "c", "title": "", "doc": {"text": "third", "score": None}},
    ]
    pa.parquet.write_table(pa.Table.from_pylist(records), save("a.parquet", b""))
    for source in (save("a.jsonl", lines_of(records)), out.parent / "a.parquet"):
        command = ("tokenize", source, "-o", out, *BYTES, "--overwrite")
        run(*command, "--field", "title", "--field", "doc.text", "--keep", "id,doc.score")
        assert texts_in(out) == ["One\n\nfirst", "third"]
        corpus = st.open_corpus(out)
        assert corpus.column("id").tolist() == ["a", "c"]
        assert corpus.column("doc.score").tolist() == pytest.approx(
            [0.5, float("nan")], nan_ok=True
        )
        assert "no field 'url'" in error_of(*command, "--field", "title", "--keep", "url")
        assert "only id, title, doc" in error_of(*command, "--keep", "id")


def test_numbers_in_a_spreadsheet_are_kept_as_numbers(save, out):
    source = save("a.csv", b"id;score;text\n007;0,5;a\n008;2;b\n")
    st.tokenize(source, out, tokenizer="bytes", keep="id,score")
    corpus = st.open_corpus(out)
    assert [corpus.column(name).tolist() for name in ("id", "score")] == [["007", "008"], [0.5, 2]]


@pytest.mark.parametrize("per_line", [False, True])
def test_a_text_in_another_encoding_can_be_skipped(save, out, per_line):
    sources = [save("a.txt", b"caf\xe9"), save("b.txt", b"tea")]
    report = st.tokenize(sources, out, tokenizer="bytes", skip_bad=True, per_line=per_line)
    assert (texts_in(out), report.left_out) == (["tea"], {"bad": 1})


def test_a_text_whose_start_is_stored_cannot_be_skipped(save, out, monkeypatch):
    monkeypatch.setattr(documents, "DOCUMENT_CHARS", 1 << 16)
    with pytest.raises(st.DataError, match="bytes that are not text"):
        source = save("a.txt", b"a\n" * 600_000 + b"caf\xe9")
        st.tokenize(source, out, tokenizer="bytes", skip_bad=True)


def test_a_quote_is_text_in_a_tsv_that_was_saved_without_quoting(save, out):
    texts = ['"Hello," he said.', '"Never closed', "b", 'a "c" d', '"Nor this', "e"]
    rows = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    st.tokenize(save("a.tsv", rows.encode()), out, tokenizer="bytes")
    assert texts_in(out) == texts
    with pytest.raises(st.DataError, match="line 9, has 1 cells"):
        cut_short = save("b.tsv", (rows.replace('"Nor', "") + '6\t"two\nlin').encode())
        st.tokenize(cut_short, out, tokenizer="bytes", overwrite=True)


def test_a_jobs_splits_replace_those_of_the_job_before(save, out):
    sources = [save(f"{name}.jsonl", jsonl([name])) for name in ("train", "valid")]
    command = ("tokenize", *sources, "-o", out, *BYTES, "--overwrite")
    assert "of their own" in error_of(*command, "--val-fraction", 0.5, status=2)
    run(*command)
    assert texts_in(out, split="val") == ["valid"]
    run(*command, "--one-split")
    assert texts_in(out) == ["train", "valid"]
    assert not [*out.glob("val*")]


def test_a_stream_around_an_iterator_loses_no_record(out):
    import datasets

    texts = [f"text {number}" for number in range(100)]
    left = iter(texts)
    stream = datasets.IterableDataset.from_generator(lambda: ({"text": text} for text in left))
    st.tokenize(stream, out, tokenizer="bytes")
    assert texts_in(out) == texts


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("cause", ["ranks", "mismatch"])
def test_a_stream_that_cannot_start_again_is_not_stored_in_part(out, monkeypatch, cause, split):
    import datasets

    texts = [f"text {number}" for number in range(200)]

    def streams(again):
        def stream(texts):
            return datasets.IterableDataset.from_generator(lambda: ({"text": t} for t in texts))

        return {"train": stream(texts), "test": stream(texts)} | {split: stream(again(texts))}

    def distrusted(*arguments, fast, **options):
        record = write_share(*arguments, fast=fast, **options | {"again": True})
        if fast:
            raise MismatchError("an id differs")
        return record

    write_share = job.write_share
    if cause == "ranks":
        monkeypatch.setenv("WORLD_SIZE", "2")
    else:
        monkeypatch.setattr(job, "write_share", distrusted)
    with pytest.raises(st.DataError, match="began differently when read again"):
        st.tokenize(streams(iter), out, tokenizer="bytes")
    st.tokenize(streams(list), out, tokenizer="bytes", overwrite=True)
    assert [texts_in(out, split=name) for name in ("train", "test")] == [texts, texts]


def test_datasets_are_read_from_memory_and_from_disk(tmp_path, out):
    import datasets

    rows = datasets.Dataset.from_list(RECORDS)
    splits = datasets.DatasetDict(train=rows.select([2, 0]), validation=rows, extra=rows.take(1))
    splits.save_to_disk(saved := tmp_path / "saved")
    datasets.load_from_disk(saved).map(lambda row: {"text": "leaves a cache file behind"})
    for source in (splits.with_format("numpy"), saved):
        st.tokenize(source, out, tokenizer="bytes", keep="id", overwrite=True)
        assert st.open_corpus(out, split="train").column("id").tolist() == [2, 0]
        assert [texts_in(out, split=name) for name in ("val", "extra")] == [TEXTS, TEXTS[:1]]
    for source in (rows.to_iterable_dataset(), RECORDS, iter(RECORDS), iter(TEXTS)):
        st.tokenize(source, out, tokenizer="bytes", overwrite=True)
        assert texts_in(out) == TEXTS
    for part in ("1/2", "0/2"):
        st.tokenize(rows, out / "parts", tokenizer="bytes", part=part)
    assert texts_in(out / "parts") == TEXTS
    with pytest.raises(st.DataError, match="record 2, has no field"):
        st.tokenize([{"text": "a"}, {}], out, tokenizer="bytes", overwrite=True)
