"""What a call returns is on the way of the gradients, and keeps the values of that call."""

import gc
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lorapass
from lorapass.runtime.ops.loss import lazy_logits
from tests.support.models import ragged_batch, tiny_model
from tests.support.networks import SmallLm, Squared, next_token_loss
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_grads, relative_error, transformed_pair

BATCH = ragged_batch((9, 9, 9))
ONE = torch.ones(())


@pytest.fixture(scope="module")
def shared_pair():
    return transformed_pair(SmallLm())


@pytest.fixture
def pair(shared_pair):
    model, reference = shared_pair
    for parameter in (*model.parameters(), *reference.state.values()):
        parameter.grad = None
    return model, reference


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def asks_for_the_gradient(loss, logits):
    (grad,) = torch.autograd.grad(loss, logits, retain_graph=True)
    loss.backward()
    return grad


def names_them_as_inputs(loss, logits):
    loss.backward(inputs=[logits], retain_graph=True)
    loss.backward()
    return logits.grad


def hooks_an_idle_conversion(loss, logits):
    logits.float().contiguous().to("cpu").register_hook(lambda grad: grad.flip(0))
    loss.backward()
    return logits


def drops_them_after_hooking(loss, logits):
    logits.register_hook(lambda grad: -grad)
    del logits
    loss.backward()
    return loss


def edits_a_view_and_reads_again(loss, logits):
    logits[:, :3].mul_(3)
    logits[0] = 0
    (loss + Squared.apply(logits, ONE)).backward()
    return logits


def edits_then_retains(loss, logits):
    logits.div_(2).retain_grad()
    (loss + Squared.apply(logits, ONE) + logits.sin().mean()).backward()
    return logits.grad


def retains_then_edits(loss, logits):
    logits.retain_grad()
    logits.div_(2)
    (loss + logits.sin().mean()).backward()
    return logits.grad


def edits_within_a_function(loss, logits):
    DoubledInPlace.apply(logits).sin().mean().backward()
    return logits


def reads_first_in_inference_mode(loss, logits):
    with torch.inference_mode():
        logits.argmax(-1)
    logits.sin().mean().backward()
    return logits


def changes_their_shape(loss, logits):
    logits.unsqueeze_(0)
    loss.backward()
    return torch.tensor(logits.shape, dtype=torch.float32)


@pytest.mark.parametrize(
    "use",
    [
        *(asks_for_the_gradient, names_them_as_inputs, hooks_an_idle_conversion),
        *(drops_them_after_hooking, edits_a_view_and_reads_again, edits_then_retains),
        *(retains_then_edits, edits_within_a_function, reads_first_in_inference_mode),
        changes_their_shape,
    ],
)
def test_lazy_logits_act_as_plain_ones(use, pair):
    model, reference = pair
    outputs = [each(**BATCH) for each in (model, reference.model)]
    assert isinstance(outputs[0]["logits"], lazy_logits.LazyLogits)
    ours, theirs = (use(output["loss"], output.pop("logits")) for output in outputs)
    assert relative_error(ours.detach(), theirs.detach()) < 1e-4
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)


def test_logits_pass_through_a_reentrant_checkpoint(pair):
    def logits_of(model, anchor):
        return model(**BATCH)["logits"]

    for each in (pair[0], pair[1].model):
        anchor = torch.ones((), requires_grad=True)
        checkpoint(logits_of, each, anchor, use_reentrant=True).sin().mean().backward()
    assert_same_grads(lorapass.adapter_state(pair[0], grads=True), pair[1].grads)


def test_an_edit_that_a_function_could_not_follow_is_refused(pair):
    logits = pair[0](**BATCH)["logits"]
    logits[:, :3].mul_(3)
    with pytest.raises(lorapass.LorapassError, match="through a view"):
        Squared.apply(logits, ONE)


def test_a_loss_keeps_nothing_of_the_logits_after_backward(pair):
    output = pair[0](**BATCH)
    loss, logits = output["loss"], output["logits"]
    storages = [weakref.ref(t.untyped_storage()) for t in (logits.recipe.inputs[0], logits.data)]
    loss.backward()
    del output, logits
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


def test_logits_of_a_head_too_large_to_copy_are_right_or_refused(pair, monkeypatch):
    monkeypatch.setattr(lazy_logits, "_LARGEST_COPIED_BYTES", 1000)
    model, reference = pair
    read, unread = (model(**BATCH)["logits"] for _ in range(2))
    assert relative_error(read.detach(), reference.model(**BATCH)["logits"].detach()) < 1e-4
    model.lm_head.weight.data[5].neg_()
    with pytest.raises(lorapass.LorapassError, match="the head was changed"):
        unread.sum()
    model.lm_head.weight.data[5].neg_()


def test_peft_under_the_backend_keeps_its_logits_and_sees_late_hooks(monkeypatch):
    monkeypatch.setattr(lazy_logits, "_LARGEST_COPIED_BYTES", 1000)
    torch.compiler.reset()
    config = peft.LoraConfig(r=4, target_modules=["up", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(SmallLm(), config)
    compiled = torch.compile(model, backend="lorapass")
    early, expected = compiled(**BATCH)["logits"], model(**BATCH)["logits"]
    model.merge_adapter()
    torch.testing.assert_close(early, expected, atol=1e-4, rtol=1e-4)
    model.unmerge_adapter()
    with model.down.register_forward_hook(lambda module, inputs, output: output * 0):
        torch.testing.assert_close(compiled(**BATCH)["loss"], model(**BATCH)["loss"])


class EditsInPlace(SmallLm):
    def forward(self, input_ids, attention_mask, labels):
        hidden = self.down(self.up(self.embedding(input_ids))).tanh() * 2
        hidden[:, 1] = 0
        return {"loss": self.lm_head(hidden).float().square().mean(), "hidden": hidden}


def test_a_hook_on_a_rounded_result_that_the_model_has_edited():
    plain = EditsInPlace().bfloat16()
    model, reference = transformed_pair(plain, precision="auto", quant="none", targets=["up"])
    for each in (model, reference.model):
        output = each(**BATCH)
        output["hidden"].register_hook(lambda grad: grad.flip(1))
        output["loss"].backward()
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, 3e-2)


class ShowsItsWorkings(SmallLm):
    """Returns one step from within each run of ops that a pass would fuse."""

    def forward(self, input_ids, attention_mask, labels):
        x = self.down(self.up(self.embedding(input_ids)))
        variance = x.float().pow(2).mean(-1, keepdim=True)
        x = (x.float() * torch.rsqrt(variance + 1e-6)).to(x.dtype)
        flat = x.view(-1, x.shape[-1])
        heads = self.qkv(flat).view(*input_ids.shape, -1).unflatten(-1, (6, 8)).transpose(1, 2)
        query, key, value = heads[:, :2], heads[:, 2:3], heads[:, 3:4]
        angles = torch.arange(input_ids.shape[1])[:, None] * torch.linspace(0.1, 1, 8)
        turned = torch.cat((-query[..., 4:], query[..., :4]), -1)
        query = query * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)
        key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        logits = self.lm_head(self.out(mixed.transpose(1, 2).flatten(2)))
        return next_token_loss(logits, labels), variance, flat, turned, key


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (torch.float32, "fp32", 1e-3),
        pytest.param(torch.bfloat16, "auto", 5e-2, marks=pytest.mark.slow),
    ],
)
def test_no_fusion_passes_a_result_by(dtype, precision, tolerance):
    model, reference = transformed_pair(ShowsItsWorkings().to(dtype), precision=precision)
    found = []
    for each in (model, reference.model):
        loss, *results = each(**BATCH)
        for result in results:
            result.retain_grad()
            result.register_hook(lambda grad: grad * 2)
        loss.backward()
        found.append([result.grad.float() for result in results])
    assert max(map(relative_error, *found)) < tolerance
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, tolerance)


def check_every_result(family, dtype, tolerance, **settings):
    plain = tiny_model(family, num_hidden_layers=1).to(dtype)
    model, reference = transformed_pair(plain, **settings)
    found = []
    for each in (model, reference.model):
        kept = []
        layer = each.model.layers[0]
        for module in (layer.self_attn.v_proj, layer.self_attn.o_proj, layer.mlp):
            module.register_forward_hook(lambda _, inputs, output, kept=kept: kept.append(output))
        extra = {"output_router_logits": True} if family == "mixtral" else {}
        output = each(**BATCH, output_hidden_states=True, **extra)
        tensors = [
            output.logits,
            *output.hidden_states[1:],
            *output.get("router_logits", ()),
            *kept,
        ]
        for tensor in tensors:
            tensor.retain_grad()
            tensor.register_hook(lambda grad: grad * 2)
        output.loss.backward()
        found.append([tensor.grad.float() for tensor in tensors])
    assert max(map(relative_error, *found)) < tolerance
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, tolerance)
    assert model.dtype == dtype  # In fp16, only if the call was one graph.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, {"precision": "auto", "recompute": "full"}),
        ("gemma2", torch.float16, {"precision": "fp16"}),
        ("mixtral", torch.float16, {"precision": "fp16", "recompute": "full"}),
    ],
)
def test_hooks_fire_on_every_result(family, dtype, settings):
    check_every_result(family, dtype, 5e-2, **settings)


@pytest.mark.slow
def test_hooks_fire_on_gathered_results():
    run_ranks(2, check_every_result, "llama", torch.bfloat16, 1e-2, tp=2, sp=True, precision="fp16")
