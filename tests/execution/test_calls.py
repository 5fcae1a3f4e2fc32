"""Calls that are repeated, overlap, or cannot run."""

import concurrent.futures
import contextlib
import copy
import threading
import types

import numpy
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint

import lorapass
from lorapass.execution.compiled_model import compiled_of
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from tests.support.models import VOCABULARY, ragged_batch, tiny_model
from tests.support.networks import SmallLm, next_token_loss
from tests.support.reference import (
    assert_same_grads,
    masks_of_step,
    randomize_adapter,
    transformed_pair,
)

BATCH = ragged_batch()


def untraced():
    return torch.compiler.set_stance("force_eager")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_each_checkpointed_call_replays_its_own_masks(use_reentrant):
    model, reference = transformed_pair(SmallLm(), dropout=0.3)

    def loss_times(factor):
        return model(**BATCH)["loss"] * factor

    with untraced():
        factors = [torch.tensor(float(n), requires_grad=True) for n in (1, 2)]
        sum(checkpoint(loss_times, n, use_reentrant=use_reentrant) for n in factors).backward()
        loss_times(3).backward()
    for step in (1, 2, 3):
        reference.mask_of = masks_of_step(step, 0.3)
        (reference.model(**BATCH)["loss"] * step).backward()
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)


def test_the_same_random_state_gives_the_same_masks():
    model, _ = transformed_pair(SmallLm(), dropout=0.3)
    with untraced():
        with torch.random.fork_rng():
            first = lorapass.step(model, BATCH)
        assert first == model(**BATCH)["loss"] != model(**BATCH)["loss"]


def test_generate_runs_without_dropout_and_keeps_the_modes():
    plain = tiny_model("gpt2", num_hidden_layers=1, resid_pdrop=0.5)
    model, reference = transformed_pair(plain, dropout=0.5)
    model.transformer.drop.eval()
    modes, ids = [each.training for each in model.modules()], BATCH["input_ids"][:, :6]
    ours, theirs = (m.generate(ids, max_new_tokens=6) for m in (model, reference.model.eval()))
    assert torch.equal(ours, theirs)
    assert [each.training for each in model.modules()] == modes


class Generating(SmallLm):
    def generate(self, meanwhile):
        meanwhile()
        return self(**BATCH)


@contextlib.contextmanager
def generating(model, pool):
    """Another thread stays within `generate` for as long as this lasts."""
    has_begun, may_end = threading.Event(), threading.Event()

    def hold():
        has_begun.set()
        may_end.wait()

    answer = pool.submit(model.generate, hold)
    answer.add_done_callback(lambda _: has_begun.set())
    has_begun.wait()
    try:
        yield
    finally:
        may_end.set()
        answer.result()


def test_overlapping_generations_leave_the_model_as_it_was():
    model, _ = transformed_pair(Generating(), dropout=0.1)
    with concurrent.futures.ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as second:
        with generating(model, pool):
            second.enter_context(generating(model, pool))
        assert not model.training
        with pytest.raises(lorapass.LorapassError, match="on another thread"):
            lorapass.step(model, BATCH)
    assert model.training
    lorapass.step(model, BATCH)
    assert compiled_of(model).traces.rewriter.graphs_run == 1


def test_a_hook_for_all_modules_may_come_after_the_first_call():
    model = lorapass.transform(torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 3)))
    x, seen = torch.ones(2, 4), []
    model(x)
    with torch.nn.modules.module.register_module_forward_hook(lambda each, *_: seen.append(each)):
        model(x)
    model(x)
    assert seen == [*model, model]


WRITES = {
    "in place": lambda layer: layer.weight.detach().mul_(2),
    "to a view of its data": lambda layer: layer.weight.data[0].zero_(),
    "through NumPy": lambda layer: numpy.asarray(layer.weight.detach().view(torch.uint8)).fill(0),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_computed_weight_is_refused_in_every_mode(write, mode):
    model = lorapass.transform(SmallLm().bfloat16(), lorapass.Plan(train_modules=["lm_head"]))
    for layer in (model.up, model.lm_head):
        refusal = pytest.raises((lorapass.LorapassError, ValueError), match=r"written to|read-only")
        with mode(), refusal:
            WRITES[write](layer)


def test_dora_follows_a_write_to_an_unquantized_base():
    model, _ = transformed_pair(SmallLm(), quant="none", dora=True)
    dict(model.named_parameters())["up.weight"].mul_(3)
    magnitudes = model.up.weight_lora_magnitude
    torch.testing.assert_close(model.up.weight.norm(dim=1), magnitudes.abs())


def test_a_quantized_weight_cannot_be_replaced_or_unfrozen():
    layer = lorapass.transform(SmallLm()).up
    with pytest.raises(lorapass.LorapassError, match="cannot be written to"):
        layer.weight = torch.nn.Parameter(torch.zeros(layer.weight.shape))
    with pytest.raises(lorapass.LorapassError, match="train_modules"):
        layer.weight.requires_grad_()


def test_hub_kernels_make_way_for_the_models_own_code():
    kernels = pytest.importorskip("kernels")
    plain = tiny_model("mixtral", num_hidden_layers=1)
    plain.set_use_kernels(True, mode=kernels.Mode.TRAINING)

    def needs_a_gpu(*args, **kwargs):
        raise RuntimeError("this kernel needs a GPU")

    layer = plain.model.layers[0]
    for module in (layer.input_layernorm, layer.mlp.experts):
        if hasattr(module, "kernel_layer_name"):
            module.forward = types.MethodType(needs_a_gpu, module)
    assert "forward" in vars(layer.input_layernorm)
    model = lorapass.transform(plain).eval().train()
    assert not model.use_kernels
    stacks = [each.site for each in compiled_of(model).decisions.sites if each.site.experts]
    assert [stack.format.quant for stack in stacks] == ["nf4", "nf4"]
    with untraced():
        assert lorapass.step(model, BATCH).isfinite()


def test_a_dtype_that_cannot_run_is_refused(notices):
    model = lorapass.transform(SmallLm(), lorapass.Plan(quant="none")).double()
    with pytest.raises(lorapass.LorapassError, match=r"cast to torch\.float64"):
        model(**BATCH)
    assert not notices()


@pytest.mark.parametrize("run", [lorapass.step, lambda model, batch: model(**batch)])
def test_running_out_of_cpu_memory_is_explained(run, monkeypatch):
    monkeypatch.setattr(LoraLinears, "__call__", lambda *_: torch.empty(2**58))
    with untraced(), pytest.raises(lorapass.LorapassError, match="Memory ran out") as caught:
        run(lorapass.transform(SmallLm()), BATCH)
    assert isinstance(caught.value, torch.OutOfMemoryError)


@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_fp16_gradients_are_right_at_any_scale_of_the_loss(stance):
    model, reference = transformed_pair(SmallLm(), precision="fp16", recompute="full")
    reference.step(BATCH)
    for factor in (1e-9, 1, 1e9):
        with torch.compiler.set_stance(stance):
            (model(**BATCH)["loss"] * factor).backward()
        grads = {k: v / factor for k, v in lorapass.adapter_state(model, grads=True).items()}
        assert_same_grads(grads, reference.grads, 5e-3)
        model.zero_grad()


class BreaksItsGraph(SmallLm):
    def forward(self, input_ids, attention_mask, labels, shift):
        hidden = self.down(self.up(self.embedding(input_ids) + shift).tanh())
        hidden = self.out(self.qkv(hidden)[..., :16])
        torch._dynamo.graph_break()
        return {"loss": next_token_loss(self.lm_head(hidden), labels) * 1e-7}


def backward(model, batch):
    model(**batch)["loss"].backward()


@pytest.mark.parametrize(
    ("stance", "precision", "run"),
    [
        pytest.param("default", "fp16", backward, marks=pytest.mark.slow),
        ("force_eager", "auto", backward),
        ("force_eager", "bf16", lorapass.step),
    ],
)
def test_small_gradients_survive_fp16_weights_outside_a_graph(stance, precision, run, notices):
    plain, batch = BreaksItsGraph().half(), BATCH | {"shift": torch.ones(1).half()}
    _, reference = transformed_pair(copy.deepcopy(plain).float())
    reference.step(batch)
    model = lorapass.transform(plain, lorapass.Plan(rank=4, alpha=6, precision=precision))
    randomize_adapter(model)
    calls = []
    model.up.register_forward_hook(lambda *_: calls.append(1))
    with torch.compiler.set_stance(stance):
        run(model, batch)
    assert len(calls) == 1
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, 3e-2)
    assert any("in fp32 from now on" in each for each in notices())


class BreaksInALoop(torch.nn.Module):
    """Dynamo gives up on its forward, and makes a whole graph of each block."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8)

        def forward(self, x):
            return self.linear(x).tanh()

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([self.Block(), self.Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return {"loss": x.float().sum() * 1e-9}


class BreaksAfterItsLoss(SmallLm):
    def forward(self, input_ids, attention_mask, labels):
        hidden = self.down(self.up(self.embedding(input_ids)).tanh())
        hidden = self.out(self.qkv(hidden)[..., :16])
        loss = next_token_loss(self.lm_head(hidden), labels) * 1e-7
        torch._dynamo.graph_break()
        return {"loss": loss, "hidden": hidden}


def under_a_users_compile(model):
    plan = lorapass.Plan(rank=4, alpha=6)
    compiled = torch.compile(model, backend=lorapass.backend(model, plan))
    randomize_adapter(model)
    return compiled


@pytest.mark.parametrize(
    ("kind", "batch"),
    [
        pytest.param(
            BreaksItsGraph, BATCH | {"shift": torch.ones(1).half()}, marks=pytest.mark.slow
        ),
        (BreaksInALoop, {"x": torch.ones(2, 8).half()}),
    ],
)
def test_fp16_gradients_across_a_break_under_a_users_compile_are_refused(kind, batch):
    loss = under_a_users_compile(kind().half())(**batch)["loss"]
    with pytest.raises(lorapass.LorapassError, match=r"graph break.*would vanish"):
        loss.backward()


@pytest.mark.slow
def test_a_break_that_no_fp16_gradient_crosses_is_allowed():
    model = BreaksAfterItsLoss().half()
    _, reference = transformed_pair(copy.deepcopy(model).float())
    reference.step(BATCH)
    backward(under_a_users_compile(model), BATCH)
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, 3e-2)


def test_a_cache_in_eval_mode_decodes_in_fp16_and_refuses_gradients(notices):
    model = lorapass.transform(tiny_model("llama", num_hidden_layers=1).half()).eval()
    ids, cache = BATCH["input_ids"], transformers.DynamicCache()
    with torch.no_grad():
        model(ids, past_key_values=cache)
    output = model(ids, past_key_values=cache, labels=ids)
    assert output.logits.dtype == torch.float16 and not notices()
    with pytest.raises(lorapass.LorapassError, match="call it in training mode"):
        output.loss.backward()


def test_small_gradients_survive_a_cache_in_training_mode():
    model = lorapass.transform(tiny_model("llama", num_hidden_layers=1).half()).train()
    randomize_adapter(model)
    ids, grads = BATCH["input_ids"], []
    for factor in (1, 1e-9):
        cache = transformers.DynamicCache()
        with torch.no_grad():
            model(ids, past_key_values=cache)
        (model(ids, past_key_values=cache, labels=ids).loss * factor).backward()
        grads.append({k: v / factor for k, v in lorapass.adapter_state(model, grads=True).items()})
        model.zero_grad()
    assert_same_grads(*grads, 3e-2)


class Mixes(torch.nn.Module):
    """Its first linear gets no adapter, and a buffer is an operand of a product."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.register_buffer("mixing", torch.rand(8, 8))

    def forward(self, x):
        return self.second(self.first(x) @ self.mixing)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "fp32"), (torch.half, "auto")])
def test_inputs_and_references_follow_a_widened_model(dtype, precision):
    plain, x = Mixes().to(dtype), torch.rand(2, 8).to(dtype)
    expected = copy.deepcopy(plain).float()(x.float())
    plan = lorapass.Plan(targets=["second"], quant="none", precision=precision)
    model = lorapass.transform(plain, plan, example=(x,))
    reference = lorapass.reference(model)
    with untraced():
        for each in (model, reference):
            torch.testing.assert_close(each(x), expected, atol=0.02, rtol=0.02)


def test_a_cast_adds_nothing_to_a_saved_adapter(tmp_path):
    plain = tiny_model("llama", num_hidden_layers=1)
    plain.register_buffer("extra", torch.rand(3))
    model = lorapass.transform(plain.half())
    lorapass.save_adapter(model, tmp_path / "before")
    with untraced():
        backward(model, BATCH)
    lorapass.save_adapter(model, tmp_path / "after")
    before, after = (tmp_path / name / "adapter_model.safetensors" for name in ("before", "after"))
    assert model.extra.dtype == torch.float32
    assert load_file(before).keys() == load_file(after).keys()


def test_fp16_weights_stay_so_where_no_gradient_would_underflow():
    model = lorapass.transform(SmallLm().half(), lorapass.Plan(precision="fp16"))
    with untraced():
        lorapass.step(model, BATCH)
        with torch.no_grad():
            assert model(**BATCH)["logits"].dtype == torch.float16
        with pytest.raises(IndexError):
            model(**BATCH | {"input_ids": BATCH["input_ids"] + 10**6})
    assert model.embedding.weight.dtype == torch.float16


class AddsInPlace(SmallLm):
    """To a stream in fp32, and also through a view of it."""

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.down(self.up(self.embedding(input_ids)).tanh()).float().sin() * 2
        hidden += self.down(self.up(hidden.half()).tanh())
        hidden[:, 1:].add_(self.out(self.qkv(hidden.half())[:, :-1, :16]))
        return {"loss": next_token_loss(self.lm_head(hidden.half()), labels)}


@pytest.mark.parametrize("widens", [False, True])
def test_fp16_gradients_are_right_where_a_block_works_in_place(widens):
    model = lorapass.transform(
        AddsInPlace().half(),
        lorapass.Plan(rank=4, alpha=6, precision="fp16", quant="none"),
        passes=lambda standard: [p for p in standard if widens or p.name != "widen-activations"],
    )
    randomize_adapter(model)
    with torch.compiler.set_stance("force_eager"):
        lorapass.step(model, BATCH)
    expected = lorapass.adapter_state(model, grads=True)
    model.zero_grad()
    (model(**BATCH)["loss"] * 1e-7).backward()
    grads = {k: v * 1e7 for k, v in lorapass.adapter_state(model, grads=True).items()}
    assert_same_grads(grads, expected, 1e-2)
    assert model.embedding.weight.dtype == torch.float16


@pytest.mark.parametrize("autocast", [False, True])
def test_fp16_gradients_are_right_under_a_grad_scaler(autocast):
    model, reference = transformed_pair(SmallLm(), precision="fp16")
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad])
    scaler = torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        loss = model(**BATCH)["loss"] / 1024
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    (reference.model(**BATCH)["loss"] / 1024).backward()
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, 5e-3)


LABELS = BATCH["labels"]


@pytest.fixture(scope="module")
def causal_model():
    return lorapass.transform(tiny_model("llama", num_hidden_layers=1))


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (LABELS.clamp_min(VOCABULARY), f"label {VOCABULARY} is outside"),
        (LABELS.clamp_max(-1), "label -1 is outside"),
        (LABELS[:, :-1], "wrong shape: the loss got 36 of them for 39"),
        (LABELS.T, r"wrong shape: \(13, 3\)"),
        (LABELS[..., None], r"wrong shape: \(3, 13, 1\)"),
        (LABELS.flatten(), r"wrong shape: \(39,\)"),
        (LABELS.float(), "int64"),
        (LABELS.tolist(), "labels is of type list"),
        (LABELS.numpy(), "labels is of type ndarray"),
    ],
)
def test_bad_labels_are_named(labels, cause, causal_model):
    for run in (lorapass.step, lorapass.evaluate, lorapass.logprobs):
        with untraced(), pytest.raises(lorapass.LorapassError, match=cause):
            run(causal_model, BATCH | {"labels": labels})
