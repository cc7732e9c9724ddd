"""Attention by document, in real models. The reference gives each document to a model by itself."""

import copy
import inspect
import pickle
import subprocess
import sys
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import streamtok as st
from streamtok.integrations import edges, kernels
from streamtok.integrations.causal_lm import model_inputs
from streamtok.outputs.mirrors import keep_mirror, on_host
from tests.integrations import setting

pytestmark = pytest.mark.slow
CORPUS, DOCUMENTS = setting.ragged_corpus(12)
LENGTHS = sorted(len(document) - 1 for document in DOCUMENTS)
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def hf():
    pytest.importorskip("transformers")
    from tests.integrations import huggingface_job

    return huggingface_job


def whole_batch(view=st.packed, **options):
    """All the documents, and a row of filler."""
    rows = view(CORPUS, 24, pad_id=0)
    return st.Pipeline(rows, len(rows) + 1, last_batch="pad", shuffle=False, **options).peek()


def loss_alone(model):
    tokens = [torch.tensor(document) for document in DOCUMENTS]
    logits = torch.cat([model(ids[None, :-1], use_cache=False).logits[0] for ids in tokens])
    return F.cross_entropy(logits, torch.cat([ids[1:] for ids in tokens]))


def assert_learns_as_alone(model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    results = []
    for result in loss, loss_alone(model):
        model.zero_grad()
        result.backward()
        results.append([result, *(weight.grad for weight in weights)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_the_model_gets_the_documents_end_to_end_and_attends_to_each_in_one_call(hf):
    model, batch = hf.new_model(), whole_batch()
    inputs = model_inputs(batch, model)

    with setting.attention_calls() as calls:
        loss = model(**inputs).loss

    is_real, offsets = batch["segment_ids"] > 0, inputs["cu_seq_lens_q"].tolist()
    given = [inputs["input_ids"][0, start:stop].tolist() for start, stop in pairwise(offsets)]
    assert sorted(given) == sorted(document[:-1] for document in DOCUMENTS)
    assert inputs["input_ids"].shape == (1, sum(LENGTHS))
    assert inputs["shift_labels"][0].equal(batch["targets"][is_real])
    assert sorted(calls) == [(length, False) for length in LENGTHS]
    assert_learns_as_alone(model, loss)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("granite", {"attention_multiplier": 2.0}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 2}),
        ("opt", {"ffn_dim": 16, "init_std": 0.3}),
        # Longer than the documents that a model is tried out on.
        ("mistral", {"sliding_window": 5, "num_key_value_heads": 1}),
        ("phimoe", {"sliding_window": 5, **EXPERTS}),  # It tells only its mask of the window.
        (
            "gemma3_text",
            {
                "sliding_window": 3,
                "layer_types": ["sliding_attention", "full_attention"],
                "num_hidden_layers": 2,
                "num_key_value_heads": 1,
                "head_dim": 8,
            },
        ),
    ],
)
def test_grouped_heads_scales_and_windows_are_kept(hf, kind, options):
    model = hf.new_model(kind, **options).eval()
    inputs = model_inputs(whole_batch(), model)

    with setting.attention_calls() as calls:
        loss = model(**inputs).loss

    assert {length for length, _ in calls} == set(LENGTHS)
    assert_learns_as_alone(model, loss)


def test_dropout_is_kept(hf):
    model = hf.new_model(attention_dropout=0.5).train()
    inputs = model_inputs(whole_batch(), model)

    assert model(**inputs).loss != model(**inputs).loss
    assert_learns_as_alone(model.eval(), model(**inputs).loss)


def test_a_router_still_gets_its_loss(hf):
    model = hf.new_model("mixtral", output_router_logits=True, **EXPERTS)
    inputs = model_inputs(whole_batch(), model)

    assert "cu_seq_lens_q" in inputs and model(**inputs).aux_loss > 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attn_implementation": "eager"}),
        ("doge", {}),  # It adds scores of its own to the mask.
        ("gpt_oss", {"head_dim": 8, **EXPERTS}),  # Sinks.
        ("gemma2", {"head_dim": 8, "num_key_value_heads": 2, "attn_implementation": "eager"}),
        (
            "llama4_text",
            {"attention_chunk_size": 5, "head_dim": 8, "intermediate_size_mlp": 16, **EXPERTS},
        ),
    ],
)
def test_other_kinds_of_attention_are_left_alone_with_their_rows(hf, kind, options):
    model, batch = hf.new_model(kind, **options).eval(), whole_batch()

    inputs = model_inputs(batch, model, keep_rows=False)

    assert inputs["input_ids"].shape == batch["inputs"].shape and "cu_seq_lens_q" not in inputs
    assert_learns_as_alone(model, model(**inputs).loss)


def test_a_model_whose_attention_would_change_is_left_alone(hf, monkeypatch, caplog):
    model, batch, usual = hf.new_model(), whole_batch(), kernels._one_by_one
    monkeypatch.setattr(kernels, "_one_by_one", lambda *args, **kwargs: usual(*args, **kwargs) / 2)

    inputs = model_inputs(batch, model)

    assert len(inputs["input_ids"]) == len(batch["inputs"]) and not model.model._forward_pre_hooks
    assert "attention would change" in caplog.text
    assert_learns_as_alone(model, model(**inputs).loss)


def test_a_model_that_takes_any_mask_for_a_sign_is_left_alone(hf, caplog):
    model = hf.new_model()

    def doubled(_, __, given, output):
        output["last_hidden_state"] *= 1 if given["attention_mask"] is None else 2

    model.model.register_forward_hook(doubled, with_kwargs=True)

    assert "cu_seq_lens_q" not in model_inputs(whole_batch(), model)
    assert "logits would change" in caplog.text


def test_rounding_that_a_deep_model_magnifies_is_not_held_against_it(hf, monkeypatch):
    model = hf.new_model(num_hidden_layers=24, initializer_range=1.0).bfloat16()
    monkeypatch.setattr(kernels, "_one_by_one", partial(off_by_a_bit, kernels._one_by_one))

    assert "cu_seq_lens_q" in model_inputs(whole_batch(), model)


def off_by_a_bit(kernel, *args, **kwargs):
    output = kernel(*args, **kwargs)
    return output * (1 + torch.finfo(output.dtype).eps)


def test_an_adapter_that_trains_some_tokens_may_pack(hf):
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=DOCUMENTS[0][:1])
    model = peft.get_peft_model(hf.new_model(), adapter)
    inputs = model_inputs(whole_batch(), model)

    assert "cu_seq_lens_q" in inputs
    assert_learns_as_alone(model, model(**inputs).loss)


@pytest.mark.parametrize(
    "output",
    [
        lambda loss, logits: {"logits": logits, "loss": loss},
        lambda loss, logits: (loss, logits),
        lambda loss, logits: logits,
    ],
)
def test_a_model_of_ones_own_is_tried_out_whatever_it_returns(output):
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(setting.VOCAB_SIZE, setting.VOCAB_SIZE)

        def forward(self, input_ids, labels=None, **_):
            logits = self.table(input_ids).cumsum(1)
            if labels is None:
                return output(None, logits)
            return output(F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), logits)

    model, batch = Running(), whole_batch(st.documents)

    labels = model_inputs(batch, model)["labels"]

    assert labels[:, 1:].equal(batch["targets"].where(batch["loss_mask"], -100))
    with pytest.raises(ValueError, match="see each other"):
        model_inputs(whole_batch(), model)


def test_the_same_inputs_suit_a_model_that_was_not_switched_over(hf):
    model = hf.new_model()
    inputs = model_inputs(whole_batch(), model)
    teacher = copy.deepcopy(model)
    model.set_attn_implementation("eager")

    for other in teacher, model:
        assert_learns_as_alone(other, other(**inputs).loss)


def test_generation_from_padded_prompts_is_unchanged(hf):
    model = hf.new_model("mistral", sliding_window=3, num_key_value_heads=1).eval()
    prompts = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    options = {"attention_mask": prompts > 0, "max_new_tokens": 5, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    before = model.generate(prompts, **options).logits

    assert "cu_seq_lens_q" in model_inputs(whole_batch(), model)

    torch.testing.assert_close(model.generate(prompts, **options).logits, before, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_is_computed_again_gets_its_own_edges(hf, reentrant):
    model = hf.new_model(num_hidden_layers=2).train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    kernels._varlen_works.cache_clear()
    batch = whole_batch()

    loss = model(**model_inputs(batch, model)).loss
    model(**model_inputs({key: rows[1:] for key, rows in batch.items()}, model))
    model(batch["inputs"])

    assert_learns_as_alone(model, loss)


def test_a_saved_or_pickled_model_loads_without_streamtok(hf, tmp_path):
    model, tokens = hf.new_model(), torch.tensor([[5, 6, 7]])
    assert "cu_seq_lens_q" in model_inputs(whole_batch(), model)
    model.save_pretrained(tmp_path)
    (tmp_path / "model.pickle").write_bytes(pickle.dumps((model, tokens, model(tokens).logits)))
    program = """
import pickle, sys
sys.modules["streamtok"] = None
model, tokens, logits = pickle.load(open("model.pickle", "rb"))
for loaded in model, type(model).from_pretrained("."):
    assert loaded(tokens, labels=tokens).logits.allclose(logits)
"""

    job = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)

    assert job.returncode == 0, job.stderr.decode()


class Reads(TorchDispatchMode):
    """Notes the operations that bring a value to the host, or whose shape depends on one."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        is_masking = name == "index" and any(index.dtype == torch.bool for index in args[1])
        if is_masking or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal"):
            self.operations.append(name)
        return operation(*args, **kwargs or {})


def test_no_step_reads_a_value_from_the_device(hf, monkeypatch):
    model, batch = hf.new_model(), whole_batch()
    model(**model_inputs(batch, model))
    keep_mirror(batch["segment_ids"], batch["segment_ids"].numpy())
    for name in "numpy", "tolist":
        monkeypatch.setattr(torch.Tensor, name, None)

    with Reads() as by_document:
        model(**model_inputs(batch, model)).loss.backward()
        model(**model_inputs(batch, model, keep_rows=True)).loss.backward()
    with Reads() as by_position:
        model(**model_inputs(batch, model) | {"cu_seq_lens_q": None})

    assert by_position.operations and not by_document.operations


@pytest.mark.parametrize("way", ["whole", "in place", "forward", "layer"])
def test_a_compiled_model_keeps_fixed_shapes(hf, way):
    torch.compiler.reset()
    model, plain, graphs, counts = hf.new_model(), hf.new_model(), [], []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    model_inputs(whole_batch(), model)  # It may have been switched over before.
    if way == "whole":
        model = torch.compile(model, **options)
    elif way == "forward":
        model.forward = torch.compile(model.forward, **options)
    else:
        (model if way == "in place" else model.model.layers[0]).compile(**options)

    for batch in st.Pipeline(st.packed(setting.ragged_corpus()[0], 24, pad_id=0), 2):
        loss = model(**model_inputs(batch, model)).loss
        torch.testing.assert_close(loss, plain(**model_inputs(batch, plain)).loss)
        counts.append(len(graphs))

    assert len(counts) > 2 and set(counts) == {counts[0]} != {0}


def test_a_compiled_function_that_calls_the_model_keeps_documents_apart(hf):
    torch.compiler.reset()
    model = hf.new_model()
    step = torch.compile(lambda inputs: model(**inputs).loss, backend="eager")

    assert_learns_as_alone(model, step(model_inputs(whole_batch(), model)))


def test_rows_are_kept_where_a_program_may_go_by_them(hf):
    model, packed = hf.new_model(), whole_batch()
    weighted = packed | {"weights": torch.ones(packed["inputs"].shape)}

    for batch, given, options in [
        (whole_batch(st.documents), model, {}),
        (packed, model, {"keep_rows": True}),
        (weighted, model, {}),
        (packed, torch.nn.DataParallel(model), {}),
    ]:
        inputs = model_inputs(batch, given, **options)
        assert inputs["labels"][:, 1:].equal(batch["targets"].where(batch["loss_mask"], -100))
    inputs = model_inputs(whole_batch(st.documents), model, keep_rows=False)
    assert inputs["input_ids"].shape == (1, sum(LENGTHS))
    assert_learns_as_alone(model, model(**inputs).loss)


def test_a_loss_of_ones_own_gets_the_rows_and_still_attends_by_document(hf):
    model, batch = hf.new_model(), whole_batch()
    inputs = model_inputs(batch, model, own_loss=True)

    with setting.attention_calls() as calls:
        loss = F.cross_entropy(model(**inputs).logits[:, :-1].mT, inputs["labels"][:, 1:])

    assert inputs["labels"][:, 1:].equal(batch["targets"].where(batch["loss_mask"], -100))
    assert calls and not any(has_mask for _, has_mask in calls)
    assert_learns_as_alone(model, loss)


def test_running_out_of_memory_in_a_trial_is_not_held_against_the_model(hf, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    model = hf.new_model()
    kernels._varlen_works.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(kernels, "_in_one_call", exhaust)
        model_inputs(whole_batch(), model)

    assert kernels._varlen_works.cache_info().currsize == 0
    assert "cu_seq_lens_q" in model_inputs(whole_batch(), model)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_no_later_batch_tries_the_model_out_as_it_would_on_one_rank_alone(hf, kind):
    model, calls = hf.new_model(kind, max_position_embeddings=9), []
    model.compile(backend="eager")
    batch = st.Pipeline(st.documents(CORPUS, 9, multiple_of=9), 4).peek()
    model_inputs({key: rows[:, :4] for key, rows in batch.items()}, model)
    model.register_forward_pre_hook(lambda *_: calls.append(1))

    model_inputs(batch, model)

    assert not calls


def test_a_trainer_that_shifts_the_labels_itself_scores_every_target(hf, tmp_path):
    class Shifting(hf.Recording):
        def compute_loss(self, model, inputs, **_):
            labels = inputs.pop("labels")
            assert labels.shape == (len(rows), 25)
            return F.cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:])

    rows = st.packed(CORPUS, 24, pad_id=0)
    trainer = Shifting(tmp_path, st.Pipeline(rows, len(rows)), max_steps=1)
    trainer.train()

    assert trainer.losses[0] == pytest.approx(loss_alone(hf.new_model()).item(), rel=1e-4)


def test_a_batch_of_filler_has_a_loss_of_zero(hf):
    model, filler = hf.new_model(), {key: rows[-1:] for key, rows in whole_batch().items()}

    assert model(**model_inputs(filler, model, keep_rows=False)).loss == 0


def test_inputs_that_were_cut_up_are_refused(hf):
    model = hf.new_model()
    inputs = model_inputs(whole_batch(), model)
    halves = {key: inputs[key][:, :8] for key in ("input_ids", "position_ids")}

    with pytest.raises(ValueError, match="before model_inputs"):
        model(**inputs | halves)


def test_context_parallelism_gets_the_rows_that_it_can_shard(hf, tmp_path):
    from accelerate.big_modeling import _attach_context_parallel_hooks

    model, rows = hf.new_model(), st.documents(CORPUS, 15, pad_id=0, multiple_of=15)
    _attach_context_parallel_hooks(model)  # They drop the mask, and so the edges.

    inputs = next(iter(hf.Recording(tmp_path, st.Pipeline(rows, 4), model).get_train_dataloader()))

    assert {key: value.shape for key, value in inputs.items()} == {
        "input_ids": (4, 16),
        "labels": (4, 16),
    }
    assert model.config._attn_implementation == "sdpa"
    with pytest.raises(ValueError, match="see each other"):
        model_inputs(whole_batch(), model)


@pytest.mark.parametrize(
    ("way", "shape"),
    [
        ("plain", (1, sum(LENGTHS))),
        ("compiled", (12, 15)),
        ("fp8", (12, 16)),
        ("sharded", (12, 16)),
        ("dealt out", (12, 15)),
    ],
)
def test_the_trainer_drops_padding_unless_something_needs_the_shape(
    hf, tmp_path, monkeypatch, way, shape
):
    rows = st.documents(CORPUS, 15, pad_id=0, multiple_of=15)
    compiling = {"torch_compile_backend": "eager"} if way == "compiled" else {}
    trainer = hf.Recording(tmp_path, st.Pipeline(rows, 12), max_steps=1, **compiling)
    trainer.train()
    if way == "fp8":
        monkeypatch.setattr(type(trainer.accelerator), "mixed_precision", "fp8")
    if way == "sharded":
        monkeypatch.setattr(trainer, "get_cp_size", lambda: 2)
    if way == "dealt out":
        trainer.args._n_gpu = 2

    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape == shape
    assert trainer.losses[0] == pytest.approx(loss_alone(hf.new_model()).item(), rel=1e-4)


def test_packed_rows_are_predicted_by_row(hf, tmp_path):
    from accelerate import Accelerator

    model, rows = hf.new_model().eval(), st.packed(CORPUS, 24, pad_id=0)
    batch, pipeline = st.Pipeline(rows, len(rows), shuffle=False).peek(), st.Pipeline(rows, 2)
    expected = model(**model_inputs(batch, model, keep_rows=True)).logits.detach()

    with setting.attention_calls() as calls:
        result = hf.Recording(tmp_path, None, model).predict(pipeline)
    loader = hf.prepare_pipeline(pipeline, Accelerator(cpu=True), model, evaluation=True)

    assert not calls[0][1] and calls[0][0] == len(DOCUMENTS[0]) - 1
    np.testing.assert_allclose(result.predictions, expected, atol=1e-4)
    assert result.label_ids.shape == (len(rows), 25)
    torch.testing.assert_close(torch.cat([model(**inputs).logits for inputs in loader]), expected)


def test_flash_attention_gets_the_edges_that_it_would_have_waited_for(hf):
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    inputs = model_inputs(whole_batch(), hf.like_flash(hf.new_model()))

    (offsets, _), (longest, _) = prepare_fa_kwargs_from_position_ids(inputs["position_ids"])
    for side in "qk":
        torch.testing.assert_close(inputs[f"cu_seq_lens_{side}"], offsets)
        assert inputs[f"max_length_{side}"] == longest == max(LENGTHS)
    assert inputs["seq_idx"].equal((inputs["position_ids"] == 0).cumsum(1).int() - 1)


@pytest.mark.parametrize("heeds_edges", [True, False])
def test_a_hybrid_may_pack_only_if_its_kernel_heeds_the_edges(hf, heeds_edges):
    def convolve(layer, args, kwargs, output):
        """Add the token before, as a convolution does."""
        numbers = kwargs.get("seq_idx") if heeds_edges else None
        follows = 1 if numbers is None else (numbers[:, 1:] == numbers[:, :-1])[..., None]
        return output + F.pad(output[:, :-1] * follows, (0, 0, 1, 0))

    model = hf.new_model(num_hidden_layers=2)
    model.model.layers[0].register_forward_hook(convolve, with_kwargs=True)

    assert len(model_inputs(whole_batch(st.documents), model)["input_ids"]) == len(DOCUMENTS) + 1
    if heeds_edges:
        assert_learns_as_alone(model, model(**model_inputs(whole_batch(), model)).loss)
    else:
        with pytest.raises(ValueError, match="see each other"):
            model_inputs(whole_batch(), model)


def test_edges_can_be_made_in_inference_mode():
    with torch.inference_mode():  # As in Lightning's validation.
        inputs = edges.with_edges({"input_ids": torch.ones(2, 2)}, np.array([[1, 2], [1, 0]]))
        assert on_host(inputs["cu_seq_lens_q"]).tolist() == [0, 1, 2, 3, 4]


# The choice of kernel. These stand in for varlen_attn, which test_attention_hardware.py runs.


def varlen_of_2_11(query, key, value, cu_q, cu_k, max_q, max_k, *, scale=None, window_size):
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16 and query.shape == key.shape
    assert cu_q.dtype == torch.int32 and cu_q.equal(cu_k) and max_q == max_k == cu_q.diff().max()
    columns, (left, right) = torch.arange(len(query)), window_size
    numbers, behind = torch.bucketize(columns, cu_q, right=True), columns[:, None] - columns
    mask = (numbers[:, None] == numbers) & (behind >= -right) & ((behind <= left) | (left < 0))
    heads = [part.transpose(0, 1)[None] for part in (query, key, value)]
    return F.scaled_dot_product_attention(*heads, mask, scale=scale)[0].transpose(0, 1)


def varlen_of_2_10(query, key, value, cu_q, cu_k, max_q, max_k, is_causal=False):
    raise AssertionError("It has no window_size, so it cannot have been called.")


def not_causal(*heads, window_size, **options):
    return varlen_of_2_11(*heads, window_size=(window_size[0], 99), **options)


def wrong_gradient(query, key, *others, **options):
    return varlen_of_2_11(query, key / 2 + key.detach() / 2, *others, **options)


@pytest.fixture
def use_varlen(monkeypatch):
    """Put a function in place of `varlen_attn`, and note the numbers of tokens it returned."""
    module = pytest.importorskip("torch.nn.attention.varlen")
    real_signature, tokens = inspect.signature(module.varlen_attn), []

    def use(function):
        def noting(*args, **kwargs):
            real_signature.bind(*args, **kwargs)
            tokens.append(len(output := function(*args, **kwargs)))
            return output

        if function is None:
            monkeypatch.setitem(sys.modules, module.__name__, None)
        monkeypatch.setattr(module, "varlen_attn", noting)
        return tokens

    kernels._varlen_works.cache_clear()
    yield use
    kernels._varlen_works.cache_clear()


@pytest.mark.parametrize(
    "varlen", [varlen_of_2_11, varlen_of_2_10, None, not_causal, wrong_gradient]
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [("mistral", {"sliding_window": 5}), ("granite", {"attention_multiplier": 0.9})],
)
def test_varlen_is_used_under_autocast_only_if_it_is_right(hf, use_varlen, varlen, kind, options):
    model = hf.new_model(kind, num_key_value_heads=1, **options).train()
    model.activation_checkpointing_enable()
    tokens, inputs = use_varlen(varlen), model_inputs(whole_batch(), model)

    with torch.autocast("cpu"):  # So the kernel is first tried inside a checkpointed layer.
        output = model(**inputs)
    output.loss.backward()

    assert tokens.count(sum(LENGTHS)) == (2 if varlen is varlen_of_2_11 else 0)
    expected = model(**inputs).logits
    assert (output.logits - expected).norm() < 0.03 * expected.norm()


def test_varlen_is_not_used_with_dropout_which_it_lacks(hf, use_varlen):
    model, tokens = hf.new_model(attention_dropout=0.1).bfloat16(), use_varlen(varlen_of_2_11)
    inputs = model_inputs(whole_batch(), model)

    model.train()(**inputs)
    assert sum(LENGTHS) not in tokens
    model.eval()(**inputs)
    assert sum(LENGTHS) in tokens


def test_the_trainers_have_the_pipeline_deliver_on_their_device(hf, tmp_path, monkeypatch):
    from accelerate import Accelerator

    model, rows = hf.new_model(), setting.counting_rows()
    pipelines = [st.Pipeline(rows, 2), st.Pipeline(rows, 2), st.Pipeline(rows, 2, device="cpu")]
    trainer, accelerator = hf.Recording(tmp_path, pipelines[0], model), Accelerator(cpu=True)
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))

    loaders = [trainer.get_train_dataloader(), trainer.get_test_dataloader(st.Pipeline(rows, 2))]
    loaders += [hf.prepare_pipeline(pipeline, accelerator, model) for pipeline in pipelines[1:]]

    devices = [loader.pipeline.peek()["inputs"].device.type for loader in loaders]
    assert devices == ["meta", "meta", "meta", "cpu"]
