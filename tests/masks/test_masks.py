"""Attention masks and `varlen`, with real attention."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import streamtok as st
from examples.tiny_gpt import TinyGPT
from tests.rows.reference import EOS, batches, in_memory

SEGMENTS = np.array([[1, 1, 2, 2, 2, 0, 0], [0] * 7, [1, 2, 3, 3, 3, 3, 3]], np.int32)
EXPECTED = np.array(
    [
        [[[k == q or (k < q and row[k] == row[q] != 0) for k in range(7)] for q in range(7)]]
        for row in SEGMENTS
    ]
)


@pytest.mark.parametrize("view", [st.packed, st.documents, st.windows])
@pytest.mark.parametrize("dtype", [None, torch.float32])
@torch.no_grad()
def test_a_transformer_gives_each_document_the_same_loss_as_alone(view, dtype):
    generator = np.random.default_rng(0)
    documents = [np.r_[generator.integers(3, 50, n - 1), EOS] for n in (9, 17, 6, 20, 4, 8, 31, 2)]
    options = {"document_masks": True} if view is st.windows else {"pad_id": 0}
    torch.manual_seed(0)
    model = TinyGPT(50, 32, width=32)
    (batch,) = batches(view(in_memory(documents), 32, **options), 8, output="torch")

    def losses(mask):
        logits = model(batch["inputs"], batch["position_ids"], mask)
        each = F.cross_entropy(logits.transpose(1, 2), batch["targets"], reduction="none")
        found = {}
        for row, segments in enumerate(batch["segment_ids"]):
            for segment in range(1, int(segments.max()) + 1):
                in_segment = (segments == segment) & batch["loss_mask"][row]
                found[tuple(batch["targets"][row, in_segment].tolist())] = each[row, in_segment]
        return found

    masked, leaky = losses(st.attention_mask(batch["segment_ids"], dtype=dtype)), losses(None)

    assert len(masked) == len(documents)
    leaks = []
    for document in map(torch.from_numpy, documents):
        alone = F.cross_entropy(model(document[None, :-1])[0], document[1:], reduction="none")
        torch.testing.assert_close(masked[tuple(document[1:].tolist())], alone)
        leaks.append(not torch.allclose(leaky[tuple(document[1:].tolist())], alone, atol=1e-3))
    assert any(leaks) == (view is not st.documents)


@pytest.mark.parametrize("name", ["numpy", "torch", "jax.numpy"])
def test_the_mask_is_the_same_in_every_library(name):
    library = pytest.importorskip(name)
    segments = library.asarray(SEGMENTS)

    boolean = st.attention_mask(segments)
    additive = st.attention_mask(segments, dtype=library.float16)

    assert type(boolean) is type(additive) is type(segments)
    assert additive.dtype == library.float16
    assert st.attention_mask(segments, dtype=boolean.dtype).dtype == boolean.dtype
    np.testing.assert_array_equal(np.asarray(boolean), EXPECTED, strict=True)
    np.testing.assert_array_equal(np.asarray(additive), np.where(EXPECTED, 0, -65504))
    with pytest.raises((TypeError, ValueError), match=r"inexact|floating"):
        st.attention_mask(segments, dtype=library.int32)
    with pytest.raises(ValueError, match=r"\[B, T\]"):
        st.attention_mask(segments[0])


def test_the_mask_can_be_made_inside_jit():
    jax = pytest.importorskip("jax")

    mask = jax.jit(lambda ids: st.attention_mask(ids, dtype=jax.numpy.bfloat16))(SEGMENTS)

    np.testing.assert_array_equal(mask == 0, EXPECTED)


def test_the_mask_never_reads_values_back_from_the_device():
    segments = torch.empty((3, 7), dtype=torch.int32, device="meta")

    mask = st.attention_mask(segments, dtype=torch.bfloat16)

    assert mask.is_meta and mask.shape == (3, 1, 7, 7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_padding_gives_no_nan_in_half_precision(dtype):
    segments, scores = torch.from_numpy(SEGMENTS), torch.full((3, 2, 7, 7), -40.0, dtype=dtype)

    added = scores + st.attention_mask(segments, dtype=dtype)
    filled = scores.masked_fill(~st.attention_mask(segments), -torch.inf)

    assert added.softmax(-1).isfinite().all() and filled.softmax(-1).isfinite().all()


def test_flex_attention_gets_the_same_mask_and_skips_empty_blocks():
    mask = create_mask(st.flex_mask(torch.from_numpy(SEGMENTS)), 3, None, 7, 7, device="cpu")
    two_documents = st.flex_mask(torch.tensor([[1] * 128 + [2] * 128]))
    blocks = create_block_mask(two_documents, 1, None, 256, 256, device="cpu")

    np.testing.assert_array_equal(mask, EXPECTED)
    assert blocks.to_dense()[0, 0].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("width", [7, 256, 1000])
def test_the_block_mask_is_the_one_that_torch_makes_from_a_dense_mask(width):
    opens = np.random.default_rng(width).random((6, width)) < 1 / 300
    ids = torch.from_numpy(opens.cumsum(1) + 1)
    ids[0], ids[1], ids[2, width // 2 :], ids[3] = 0, 1, 0, torch.arange(width) // 128 + 1

    found = st.flex_block_mask(ids)

    expected = create_block_mask(st.flex_mask(ids), 6, None, width, width, device="cpu")
    assert found.shape == expected.shape
    for name in "kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices":
        for kind in name, f"full_{name}":
            torch.testing.assert_close(getattr(found, kind), getattr(expected, kind))


def test_the_block_mask_of_a_long_row_needs_no_dense_mask():
    ids = torch.arange(1 << 14)[None] // 1000 + 1

    with torch.profiler.profile(profile_memory=True) as profile:
        st.flex_block_mask(ids)

    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < ids.numel() ** 2 / 100


def test_varlen_covers_the_whole_batch_at_a_fixed_shape_if_asked():
    free, fixed = st.varlen()({"segment_ids": SEGMENTS}), st.varlen(9)({"segment_ids": SEGMENTS})

    assert free["cu_seqlens"].tolist() == [0, 2, 5, 7, 14, 15, 16, 21]
    assert fixed["cu_seqlens"].tolist() == [0, 2, 5, 7, 14, 15, 16, 21, 21, 21]
    assert fixed["cu_seqlens"].dtype == np.int32
    assert type(fixed["max_seqlen"]) is int and fixed["max_seqlen"] == 7
    with pytest.raises(ValueError, match="7 segments, more than max_segments=6"):
        st.varlen(6)({"segment_ids": SEGMENTS})


def test_varlen_takes_each_plain_window_as_one_segment():
    rows = st.windows(st.open_corpus(np.arange(9)), 4)

    (batch,) = batches(rows, 2, stages=[st.varlen()], output="torch")

    assert batch["cu_seqlens"].dtype == torch.int32
    assert (batch["cu_seqlens"].tolist(), batch["max_seqlen"]) == ([0, 4, 8], 4)


def test_varlen_offsets_are_split_whatever_the_tokens_are_called():
    batch = st.split_batch(2)(
        st.varlen()({"input_ids": SEGMENTS[::2], "segment_ids": SEGMENTS[::2]})
    )

    assert batch["cu_seqlens"].tolist() == [[0, 2, 5, 7, 7, 7, 7], [0, 1, 2, 7, 7, 7, 7]]
