"""Attention by document on a real GPU. These skip without one."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import streamtok as st
from streamtok.integrations import kernels
from streamtok.integrations.causal_lm import model_inputs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICE = "cuda"
RANDOM = np.random.default_rng(0)
DOCUMENTS = [[*RANDOM.integers(2, 512, length), 1] for length in RANDOM.integers(1, 400, 24)]
NUM_TOKENS = sum(len(document) - 1 for document in DOCUMENTS)


def packed_rows():
    corpus = st.open_corpus(np.concatenate(DOCUMENTS).astype(np.uint16), eos_id=1)
    return st.packed(corpus, 1024, pad_id=0)


def whole_batch():
    rows = packed_rows()
    return next(iter(st.Pipeline(rows, len(rows), device=DEVICE)))


def new_model(kind="llama", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 512, "bos_token_id": None, "eos_token_id": 1}
    options = {"initializer_range": 0.05} | sizes | heads | tokens | options
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)


def gradient_of(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.float().flatten() for weight in model.parameters()])


def loss_alone(model):
    tokens = [torch.tensor(document, device=DEVICE) for document in DOCUMENTS]
    logits = torch.cat([model(ids[None, :-1], use_cache=False).logits[0] for ids in tokens])
    return F.cross_entropy(logits.float(), torch.cat([ids[1:] for ids in tokens]))


@pytest.fixture
def varlen_tokens(monkeypatch):
    """The numbers of tokens that `varlen_attn` was called on."""
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    if "window_size" not in inspect.signature(varlen.varlen_attn).parameters:
        pytest.skip("needs torch 2.11")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an A100 or later")
    tokens, usual = [], kernels._in_one_call

    def noting(heads, *others):
        tokens.append(len(heads[0]))
        return usual(heads, *others)

    monkeypatch.setattr(kernels, "_in_one_call", noting)
    return tokens


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast", "float32"])
@pytest.mark.parametrize(
    ("kind", "options", "suits_varlen"),
    [
        ("llama", {}, True),
        ("llama", {"head_dim": 128}, True),
        ("llama", {"head_dim": 320}, False),
        ("mistral", {"sliding_window": 50}, True),
        ("granite", {"attention_multiplier": 0.3}, True),
    ],
)
def test_the_gradients_are_those_of_each_document_alone(
    varlen_tokens, kind, options, suits_varlen, precision
):
    model = new_model(kind, **options).train()
    expected = gradient_of(model, loss_alone(model))
    model.activation_checkpointing_enable()
    if precision != "autocast":
        for weight in model.parameters():  # Not the rotary frequencies, which need their digits.
            weight.data, weight.grad = weight.data.to(getattr(torch, precision)), None

    with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"):
        loss = model(**model_inputs(whole_batch(), model)).loss
    found = gradient_of(model, loss * 1024) / 1024  # Or float16 would lose the small ones.

    assert (found - expected).norm() < (1e-3 if precision == "float32" else 0.06) * expected.norm()
    assert (NUM_TOKENS in varlen_tokens) == (suits_varlen and precision != "float32")


def test_dropout_is_kept(varlen_tokens):
    model = new_model(attention_dropout=0.5).bfloat16().train()
    inputs = model_inputs(whole_batch(), model)

    assert not model(**inputs).logits.equal(model(**inputs).logits)
    assert "cu_seq_lens_q" in inputs and NUM_TOKENS not in varlen_tokens


@pytest.mark.parametrize("keep_rows", [False, True])
def test_a_step_does_not_wait_for_the_device(keep_rows):
    model = new_model().bfloat16()
    model(**model_inputs(whole_batch(), model)).loss.backward()
    batch = whole_batch()

    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(**model_inputs(batch, model, keep_rows=keep_rows)).loss
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert loss.item() == pytest.approx(loss_alone(model).item(), rel=0.01)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_trainer_takes_its_batches_on_the_device(varlen_tokens, tmp_path, compiles):
    model, rows = new_model(), packed_rows()
    from transformers import TrainingArguments

    from streamtok.integrations.huggingface import Trainer

    if torch.cuda.device_count() > 1:
        pytest.skip("the Trainer would use DataParallel")
    expected, pipeline = loss_alone(model).item(), st.Pipeline(rows, len(rows))
    options = {"max_steps": 1, "bf16": True, "report_to": [], "save_strategy": "no"}
    arguments = TrainingArguments(tmp_path, torch_compile=compiles, **options)
    trainer = Trainer(model, arguments, train_dataset=pipeline)

    assert trainer.train().training_loss == pytest.approx(expected, rel=0.01)
    assert (NUM_TOKENS in varlen_tokens) != compiles
    assert pipeline.peek()["inputs"].is_cuda


def test_flex_attention_with_our_block_mask_keeps_documents_apart():
    from torch.nn.attention.flex_attention import flex_attention

    ids = whole_batch()["segment_ids"]
    heads = torch.randn(3, len(ids), 2, ids.shape[1], 64, device=DEVICE).unbind()

    found = torch.compile(flex_attention)(*heads, block_mask=st.flex_block_mask(ids))

    expected = F.scaled_dot_product_attention(*heads, st.attention_mask(ids))
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01)
