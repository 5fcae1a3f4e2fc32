"""Hand-written modules: every spelling of a linear, and code that is awkward to trace."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import lorapass
from tests.support.models import randomized
from tests.support.reference import (
    assert_same_grads,
    assert_same_step,
    decoded,
    randomize_adapter,
    transformed_pair,
)

CLASSES = 37


def batch_of(rows=3, tokens=5):
    generator = torch.Generator().manual_seed(rows)
    ids, labels = torch.randint(CLASSES, (2, rows, tokens), generator=generator)
    labels[0, :2] = -100
    return {"ids": ids, "labels": labels}


class Network(nn.Module):
    """`body(self, x)` stands between an embedding and a head."""

    def __init__(self, body, **members):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 20)
        self.up, self.gate, self.down = nn.Linear(20, 33), nn.Linear(20, 33), nn.Linear(33, 20)
        for name, member in members.items():
            setattr(self, name, member)
        self.lm_head = nn.Linear(20, CLASSES)
        self.body = body
        randomized(self)

    def forward(self, ids, labels):
        logits = self.lm_head(self.body(self, self.embedding(ids)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def gated(self, x):
    return x + self.down(F.silu(self.gate(x)) * self.up(x))


def looped(self, x):
    for _ in range(3):
        x = gated(self, x).tanh()
    return x


def branching_on_data(self, x):
    x = gated(self, x)
    return gated(self, x.tanh()) if x.abs().sum().item() >= 0 else x


def in_place(self, x):
    x = gated(self, x)
    x *= 0.5
    x[:, 0] = 1
    up = self.up(x)
    hidden = F.relu(self.gate(x), inplace=True).clone()
    hidden += up
    return self.down(hidden)


def checkpointed(self, x):
    x = checkpoint(gated, self, x, use_reentrant=False)
    return checkpoint(gated, self, x.tanh(), use_reentrant=False)


def partly_without_gradient(self, x):
    x = gated(self, x)
    with torch.no_grad():
        gate = self.gate(x)
    return self.down(self.up(x) * gate)


def with_conv1d(self, x):
    return self.back(self.conv(gated(self, x)).tanh())


BODIES = {
    body.__name__: body
    for body in (gated, looped, branching_on_data, in_place, checkpointed, partly_without_gradient)
}


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("body", BODIES)
def test_control_flow_and_mutation(body, recompute):
    model, reference = transformed_pair(Network(BODIES[body]), recompute=recompute)
    assert_same_step(model, reference, batch_of())
    assert_same_step(model, reference, batch_of(2, 9))


@pytest.mark.parametrize("body", BODIES)
def test_half_precision_weights(body):
    model, reference = transformed_pair(Network(BODIES[body]).bfloat16(), precision="bf16")
    assert abs(lorapass.step(model, batch_of()) - reference.step(batch_of())) < 5e-2
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, 0.15)


def test_conv1d():
    plain = Network(with_conv1d, conv=Conv1D(27, 20), back=Conv1D(20, 27))
    assert_same_step(*transformed_pair(plain), batch_of())


def test_a_graph_break_is_reported(notices):
    model, _ = transformed_pair(Network(branching_on_data))
    lorapass.step(model, batch_of())
    assert any("graph break" in message for message in notices())


def test_hooks_see_and_change_a_layers_result():
    model, reference = transformed_pair(Network(gated))
    assert_same_step(model, reference, batch_of())
    for each in (model, reference.model):
        each.down.register_forward_hook(lambda module, inputs, output: output * 3)
    assert_same_step(model, reference, batch_of())


class Bare(nn.Module):
    def __init__(self, product, shape):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(shape)), nn.Parameter(torch.zeros(33))
        self.product = product

    def forward(self, x):
        return self.product(x, self.weight, self.bias)


SPELLINGS = {
    "linear": (lambda x, w, b: F.linear(x, w, b), (33, 20)),
    "keywords": (lambda x, w, b: F.linear(input=x, weight=w, bias=b), (33, 20)),
    "matmul": (lambda x, w, b: x @ w + b, (20, 33)),
    "transposed": (lambda x, w, b: torch.matmul(x, w.t()), (33, 20)),
    "cast": (lambda x, w, b: F.linear(x, w.to(x.dtype)), (33, 20)),
    "einsum": (lambda x, w, b: torch.einsum("btd,hd->bth", x, w), (33, 20)),
    "addmm": (lambda x, w, b: torch.addmm(b, x.view(-1, 20), w).view(*x.shape[:2], 33), (20, 33)),
}


def assert_same_as_merged_weights(plain, transposed=()):
    """The reference computes with `W + s B A` in place of each weight, however that is read."""
    plan = lorapass.Plan(rank=3, alpha=5, precision="fp32")
    model = lorapass.transform(copy.deepcopy(plain), plan)
    randomize_adapter(model)
    state = {key: value.requires_grad_() for key, value in lorapass.adapter_state(model).items()}
    weights = {}
    for name in ("up", "gate", "down"):
        a, b = (state[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
        weight = plain.get_submodule(name).weight.detach()
        merged = decoded((weight.T if name in transposed else weight).contiguous(), plan)
        merged = merged + plan.alpha / plan.rank * b @ a
        weights[f"{name}.weight"] = merged.T if name in transposed else merged
    expected = torch.func.functional_call(plain, weights, (), batch_of())
    expected.backward()
    assert abs(lorapass.step(model, batch_of()) - expected) < 1e-4
    grads = {key: value.grad for key, value in state.items()}
    assert_same_grads(lorapass.adapter_state(model, grads=True), grads)
    return model


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_quantized_and_fused(spelling, notices):
    product, shape = SPELLINGS[spelling]
    plain = Network(gated, up=Bare(product, shape))
    model = assert_same_as_merged_weights(plain, ["up"] if shape == (20, 33) else [])
    assert notices() == []
    report = lorapass.inspect(model).to_dict()
    assert report["fused"] == [["gate", "up"]]


def test_a_parent_may_multiply_by_its_childs_weight(notices):
    def body(self, x):
        return self.down(F.linear(x, self.up.weight) * (x @ self.gate.weight.T))

    assert_same_as_merged_weights(Network(body))
    assert notices() == []


def test_any_other_read_of_a_weight_is_right_and_reported(notices):
    def body(self, x):
        return gated(self, x) * self.up.weight.square().mean(0) + self.gate.weight[3]

    assert_same_as_merged_weights(Network(body))
    assert any("decoded whole" in message for message in notices())


def test_two_layers_may_share_one_weight():
    plain = Network(gated)
    plain.gate.weight = plain.up.weight
    model, reference = transformed_pair(plain)
    assert_same_step(model, reference, batch_of())
    assert model.gate.weight_quantized is model.up.weight_quantized


def test_a_linear_that_never_runs_is_still_a_site():
    model, reference = transformed_pair(Network(gated, spare=nn.Linear(20, 7)))
    assert_same_step(model, reference, batch_of())
    sites = {site["name"]: site for site in lorapass.inspect(model).to_dict()["sites"]}
    assert (sites["spare"]["format"], sites["spare"]["rank"]) == ("nf4", 4)


def test_a_sequential_with_a_loss_outside():
    plain = randomized(nn.Sequential(nn.Linear(11, 70), nn.GELU(), nn.Linear(70, 5)))
    model, reference = transformed_pair(plain)
    inputs = [torch.linspace(-1, 1, 44).view(4, 11).requires_grad_() for _ in range(2)]
    for each, x in zip((model, reference.model), inputs, strict=True):
        each(x).square().sum().backward()
    torch.testing.assert_close(*(x.grad for x in inputs), atol=1e-4, rtol=1e-4)
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)
