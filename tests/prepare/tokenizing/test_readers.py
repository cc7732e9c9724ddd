import bz2
import csv
import gzip
import io
import lzma

import pytest
import zstandard

import streamtok as st
from streamtok.prepare.tokenizing import documents
from tests.prepare.tokenizing.helpers import jsonl, prose, texts_in

PAIRED = ['"It opens here', "goes on", 'and closes here"']


def bare_tsv(texts, header="id\ttext"):
    rows = [f"{n}\t{text}" if "\t" in header else text for n, text in enumerate(texts)]
    return "\n".join([header, *rows, ""]).encode()


@pytest.mark.parametrize("header", ["id\ttext", "text"])
@pytest.mark.parametrize("telling", ['He said "no".', '"No," he said.'])
@pytest.mark.parametrize("place", [0, 4])
def test_paired_quotes_are_text_where_another_row_shows_it(save, out, header, telling, place):
    texts = ['"Whole"', *PAIRED]
    texts.insert(place, telling)
    source = save("a.tsv", bare_tsv(texts, header))
    for number in range(3):
        st.tokenize(source, out, tokenizer="bytes", part=(number, 3))
    assert texts_in(out) == texts


@pytest.mark.parametrize("header", ["id\ttext", "text"])
def test_paired_quotes_that_nothing_settles_are_a_question(save, out, header):
    with pytest.raises(st.DataError, match="line 3, has quotes that may be text"):
        st.tokenize(save("a.tsv", bare_tsv(["first", *PAIRED], header)), out, tokenizer="bytes")


def test_paired_quotes_join_no_rows_long_after_quotes_that_seemed_to_be_quoting(save, out):
    source = save("a.tsv", bare_tsv(['"Whole"', *["plain " * 200] * 1500, *PAIRED]))
    with pytest.raises(st.DataError, match="line 1503, has quotes that may be text"):
        st.tokenize(source, out, tokenizer="bytes")


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("telling", ['He said "no".', "two\nlines", "a\ttab"])
def test_a_tsv_that_was_saved_with_quoting_keeps_its_cells_whole(save, out, quoting, telling):
    texts = ["if x:\n\treturn\nend", "plain", telling]
    writer = csv.writer(table := io.StringIO(), delimiter="\t", quoting=quoting)
    writer.writerows([("id", "text"), *enumerate(texts)])
    st.tokenize(save("a.tsv", table.getvalue().encode()), out, tokenizer="bytes")
    assert texts_in(out) == texts


def test_a_tsv_that_is_quoted_in_some_rows_and_bare_in_others_is_a_question(save, out):
    with pytest.raises(st.DataError, match="line 2, has quotes that may be text"):
        st.tokenize(save("a.tsv", bare_tsv(['"a ""b"""', 'c "d"'])), out, tokenizer="bytes")


def test_a_doubled_quote_shows_that_a_cell_of_several_lines_is_one(save, out):
    st.tokenize(save("a.tsv", b'text\n"one\ntwo"\n"a ""b"""\n'), out, tokenizer="bytes")
    assert texts_in(out) == ["one\ntwo", 'a "b"']


def test_a_tsv_with_a_quoted_header_has_no_bare_quotes(save, out):
    source = save("a.tsv", b'"id"\t"text"\n1\t"as R \\"escapes\\" them"\n')
    with pytest.raises(st.DataError, match="is no table from line 2"):
        st.tokenize(source, out, tokenizer="bytes")


@pytest.mark.parametrize("rows", [b"type,body\ntext,a\n", b"type,body\nlink,\ntext,b\ntext,c\n"])
def test_a_row_that_holds_the_word_text_is_not_the_header(save, out, rows):
    with pytest.raises(st.DataError, match="starts with type, body"):
        st.tokenize(save("a.csv", rows), out, tokenizer="bytes")


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstandard.compress,
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_later_stream_that_is_damaged_or_cut_is_an_error(save, out, suffix):
    first, second = (COMPRESSORS[suffix](jsonl([text])) for text in ("one", "two"))
    for broken in (b"?" + second[1:], second[:3], second[:-3]):
        with pytest.raises(st.StorageError, match="Check that it is whole"):
            st.tokenize(save(f"a.jsonl.{suffix}", first + broken), out, tokenizer="bytes")


def test_padding_between_streams_is_not_taken_for_the_end(save, out):
    padded = b"".join(lzma.compress(jsonl([text])) + bytes(1 << 10) for text in ("one", "two"))
    with pytest.raises(st.StorageError, match="Unpack it first"):
        st.tokenize(save("a.jsonl.xz", padded), out, tokenizer="bytes")


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
@pytest.mark.parametrize("num_parts", [1, 5])
def test_a_very_long_text_falls_whole_into_one_split(save, out, monkeypatch, suffix, num_parts):
    monkeypatch.setattr(documents, "DOCUMENT_CHARS", 1500)
    texts = [f"{number} {prose(2000)}".replace("the", f"t{number}") for number in range(8)]
    sources = [
        save(f"{number}.{suffix}", text.encode() if suffix == "txt" else jsonl([text]))
        for number, text in enumerate(texts)
    ]
    for number in range(num_parts):
        st.tokenize(sources, out, tokenizer="bytes", val_fraction=0.5, part=(number, num_parts))
    train, val = (texts_in(out, split=split) for split in ("train", "val"))
    assert len(train + val) > 4 * len(texts)
    held_out = [text for text in texts if text in "".join(val)]
    assert "".join(val) == "".join(held_out)
    assert "".join(train) == "".join(text for text in texts if text not in held_out)
