"""`open_corpus` over headerless shards and arrays, and what it says of bad arguments."""

import fsspec
import numpy as np
import pytest

import streamtok as st
from streamtok.storage import local
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused, tokens_of
from tests.support.counting import write_shards
from tests.support.http_server import HttpServer

TOKENS = np.arange(1200, dtype=np.uint16)
DOCS = w.documents(40)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int32", "int64"])
def test_every_dtype_reads_across_shards_even_empty_ones(tmp_path, dtype):
    tokens = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, 500, dtype, endpoint=True)
    folder = write_shards(tmp_path, tokens, [0, 7, 7, 300])
    corpus = assert_holds(folder, [tokens], indexed=False, dtype=dtype, check_dtype=False)
    assert corpus.dtype == tokens_of(corpus).dtype == dtype


def test_every_kind_of_source_gives_the_same_corpus(tmp_path, s3):
    folder = write_shards(tmp_path / "data", TOKENS, range(100, 1200, 100))
    files = [folder / f"train_{number}.bin" for number in range(12)]
    TOKENS.tofile(tmp_path / "whole")
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.bin", TOKENS.tobytes())
    url = s3.upload(folder)
    with HttpServer(tmp_path) as server:
        sources = [tmp_path / "whole", folder, f"{folder}/", f"file://{folder}", folder / "*.bin"]
        sources += [tmp_path / "**" / "train_*", files, set(files), folder.glob("*.bin"), TOKENS]
        sources += [f"memory://{tmp_path.name}", f"{server.endpoint}/whole"]
        corpora = [
            assert_holds(source, [TOKENS], indexed=False, dtype="uint16") for source in sources
        ]
    for source in (url, f"{url}/train_*.bin", [*files[:11], f"{url}/train_11.bin"]):
        corpora.append(st.open_corpus(source, dtype="uint16", storage_options=s3.storage_options))
    assert len({corpus.fingerprint["sample"] for corpus in corpora}) == 1


def test_a_list_keeps_its_order(tmp_path):
    write_shards(tmp_path, TOKENS, [500])
    files = [tmp_path / "train_1.bin", tmp_path / "train_0.bin"]
    assert_holds(files, [TOKENS[500:], TOKENS[:500]], indexed=False, dtype="uint16")


def test_slices_of_slices_are_corpora(tmp_path):
    corpus = st.open_corpus(write_shards(tmp_path, TOKENS, [300, 700]), dtype="uint16")
    np.testing.assert_array_equal(tokens_of(corpus[250:-100][100:500]), TOKENS[350:750])
    with pytest.raises(TypeError, match=r"corpus\.read"):
        corpus[3]
    with pytest.raises(ValueError, match="stop"):
        corpus.read(0, 1201)


def test_synthetic_tokens_depend_on_the_seed_alone():
    first, again, other = (st.synthetic(5000, vocab_size=10, seed=seed) for seed in (1, 1, 2))
    assert set(tokens_of(first)) == set(range(10))
    np.testing.assert_array_equal(tokens_of(first)[77:99], again.read(77, 99))
    assert (tokens_of(first) != tokens_of(other)).mean() > 0.8


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (bytes(8), {}, 'such as dtype="uint16"'),
        (bytes(10), {"dtype": "uint32"}, "10 bytes, which is not a multiple of 4"),
        (b"", {"dtype": "uint16"}, "no tokens"),
        (bytes(8), {"dtype": "uint8", "eos_id": 256}, "cannot occur in uint8"),
        (bytes(8), {"dtype": "uint8", "column": "ids"}, "Leave column out"),
        (bytes(8), {"dtype": "uint8", "mask": "labels"}, "Leave mask out"),
        (TOKENS.tobytes(), {"dtype": "uint32", "vocab_size": 50_000}, "outside vocab_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_cause_and_the_fix(tmp_path, content, options, message):
    (tmp_path / "a.bin").write_bytes(content)
    assert_refused(tmp_path, message, **options)


@pytest.mark.parametrize("source", ["", "absent", "*.bin"])
def test_no_match_is_an_error(tmp_path, source):
    assert_refused(tmp_path / source, "No file matches", dtype="uint16")
    assert_refused([], "source is empty")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32"},
        {"dtype": "int16"},
        {"dtype": ">u2"},
        {"dtype": "nonsense"},
        {"split": ""},
        {"mask": True},
        {"column": 3},
        {"vocab_size": 0},
        {"eos_id": -1},
        {"bos_id": 1.5},
        {"eos_id": 10, "vocab_size": 10},
        {"patience_s": 0},
    ],
)
def test_a_bad_argument_is_named(tmp_path, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        st.open_corpus(tmp_path, **options)


def test_an_array_must_be_flat_integers_that_fit():
    for array in (np.ones(4), np.ones((2, 2), int)):
        with pytest.raises(ValueError, match="integers in one dimension"):
            st.open_corpus(array)
    with pytest.raises(TypeError, match="NumPy array"):
        st.open_corpus([1, 2, 3])
    with pytest.raises(ValueError, match="no splits"):
        st.open_corpus(TOKENS, split="train")
    assert_refused(np.array([1, 70_000]), "uint16 cannot", dtype="uint16")


@pytest.mark.parametrize(
    ("stored", "opened", "vocab_size"),
    [
        ("uint32", "uint16", 50_257),
        ("int32", "uint16", 256_000),
        ("int64", "uint16", 50_257),
        ("int64", "int32", 128_000),
        ("uint16", "uint8", 65),
        ("int32", "uint16", 4),
    ],
)
def test_wide_tokens_opened_as_narrow_ones_are_caught(tmp_path, stored, opened, vocab_size):
    np.random.default_rng(0).integers(vocab_size, size=2000, dtype=stored).tofile(
        tmp_path / "a.bin"
    )
    assert_refused(tmp_path, "real tokens are wider", dtype=opened)
    assert st.open_corpus(tmp_path, dtype=opened, check_dtype=False).num_tokens > 2000


def zipf(vocab_size, dtype, size=4000):
    """Ids as text has them: a few common ones, and a long tail."""
    return (vocab_size ** np.random.default_rng(0).random(size) - 1).astype(dtype)


@pytest.mark.parametrize(
    ("tokens", "opened"),
    [
        (zipf(50_257, "uint16"), "uint32"),
        (zipf(32_000, "uint16"), "int32"),
        (zipf(50_257, "uint16"), "int64"),
        (zipf(128_000, "uint32"), "int64"),
        (zipf(65, "uint16"), "uint32"),
        (zipf(65, "uint8"), "uint16"),
        (zipf(256, "uint8"), "uint32"),
        (np.random.default_rng(0).integers(4, size=4000, dtype=np.uint16), "uint32"),
        (np.random.default_rng(0).integers(50_257, size=20, dtype=np.uint16), "uint32"),
        (np.r_[np.zeros(2000, np.uint16), TOKENS], "uint32"),
    ],
)
def test_narrow_tokens_opened_as_wide_ones_are_caught(tmp_path, tokens, opened):
    for name in ("a.bin", "a.npy", "a.ds"):
        assert_refused(w.raw(tmp_path / name, [tokens]), "real tokens are narrower", dtype=opened)
        assert_holds(tmp_path / name, [tokens], indexed=False, dtype=tokens.dtype)
    assert st.open_corpus(tmp_path / "a.bin", dtype=opened, check_dtype=False).dtype == opened


@pytest.mark.parametrize(
    "tokens",
    [
        zipf(262_144, "uint32"),
        zipf(10_000_000, "int32"),
        zipf(262_144, "int64"),
        zipf(4096, "uint16"),
        np.random.default_rng(0).integers(200_000, size=4000, dtype=np.uint32),
        np.random.default_rng(0).integers(32_000, 40_192, size=4000, dtype=np.uint16),
        np.random.default_rng(0).integers(10_000, 14_096, size=4000, dtype=np.uint16),
        np.random.default_rng(0).integers(65_536, size=4000, dtype=np.uint16),
        np.arange(3_000_000_000, 3_000_200_000, dtype=np.uint32),
        np.arange(65_536, dtype=np.uint16),
    ],
)
def test_large_vocabularies_and_ids_in_a_band_pass(tmp_path, tokens):
    assert_holds(w.raw(tmp_path / "a.bin", [tokens]), [tokens], indexed=False, dtype=tokens.dtype)


def test_one_narrow_shard_among_many_is_caught(tmp_path):
    write_shards(tmp_path, np.arange(120_000, dtype=np.uint32), range(1200, 120_000, 1200))
    zipf(50_257, "uint16", 100).tofile(tmp_path / "train_41.bin")
    assert_refused(tmp_path, r"train_41\.bin, read as uint32", dtype="uint32")


def test_one_wide_shard_among_many_or_one_that_starts_with_zeros_is_caught(tmp_path):
    write_shards(tmp_path / "many", np.tile(TOKENS, 100), range(1200, 120_000, 1200))
    TOKENS[:40].astype(np.uint32).tofile(tmp_path / "many" / "train_41.bin")
    assert_refused(tmp_path / "many", r"train_41\.bin, read as uint16.*wider", dtype="uint16")
    np.r_[np.zeros(2000, np.uint32), TOKENS].tofile(tmp_path / "late.bin")
    assert_refused(tmp_path / "late.bin", "wider", dtype="uint16")


@pytest.mark.parametrize("pattern", [[0], [7], [0x4141], [0x2020], [500, 0], range(20), range(65)])
def test_constant_data_and_small_vocabularies_pass(tmp_path, pattern):
    tokens = np.resize(np.array(pattern, np.uint16), 2000)
    assert_holds(w.raw(tmp_path / "a.bin", [tokens]), [tokens], indexed=False, dtype="uint16")


def test_a_long_list_of_numbers_is_not_taken_for_wider_tokens(tmp_path):
    tokens = np.random.default_rng(0).integers(50_257, size=20_000, dtype=np.uint16)
    tokens[1:2000:2] = 11  # GPT-2's comma.
    assert_holds(w.raw(tmp_path / "a.bin", [tokens]), [tokens], indexed=False, dtype="uint16")


def test_a_dtype_must_agree_with_the_files_unless_others_need_it(tmp_path):
    wide = [doc.astype(np.int32) for doc in DOCS]
    described = w.megatron(tmp_path / "a", wide)
    assert_holds(described, wide, dtype="int32")
    assert_refused(described, "megatron file of int32", dtype="uint16")
    assert_holds(
        [described, w.raw(tmp_path / "b.bin", DOCS)], wide + DOCS, indexed=False, dtype="uint16"
    )


def test_the_written_eos_id_is_the_default(tmp_path):
    st.write(tmp_path, [[5, 6], [7]], dtype="uint16", eos_id=2)
    assert st.open_corpus(tmp_path).eos_id == 2
    assert st.open_corpus(tmp_path, eos_id=3).eos_id == 3
    assert st.open_corpus(tmp_path, bos_id=5).eos_id is None


def test_many_local_shards_share_thread_hops(tmp_path, monkeypatch):
    write_shards(tmp_path, np.tile(TOKENS, 2), range(2, 2400, 2))
    hops, in_thread = [], local.in_thread
    monkeypatch.setattr(local, "in_thread", lambda *args: hops.append(1) or in_thread(*args))
    assert len(st.open_corpus(tmp_path, dtype="uint16").shards) == 1200
    assert len(hops) < 50


def test_rows_that_were_packed_already_can_be_split_at_their_separators(tmp_path):
    st.write(tmp_path, [[5, 2, 6, 7], [2, 8, 9, 2]], dtype="uint16")
    assert st.open_corpus(tmp_path, eos_id=2).document_lengths().tolist() == [4, 4]
    unpacked = st.open_corpus(tmp_path, eos_id=2, document_index=False)
    assert unpacked.document_lengths().tolist() == [2, 3, 3]


def test_megatrons_cache_does_not_hide_the_pair_that_has_its_name(tmp_path):
    w.megatron(tmp_path / "a", DOCS)
    (cache := tmp_path / "a/cache/GPTDataset_indices").mkdir(parents=True)
    np.save(cache / "0f-GPTDataset-train-document_index.npy", np.arange(40))
    (cache / "0f-GPTDataset-train-description.txt").write_text("{}")
    assert_holds(tmp_path / "a", DOCS)
