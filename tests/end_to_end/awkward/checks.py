"""A network against itself with `W + s B A` in place of each weight, however it reads that."""

import torch

import lorapass
from lorapass.adapters.keys import parameters_by_key
from lorapass.execution.compiled_model import compiled_of
from tests.end_to_end.awkward.networks import CLASSES, build
from tests.support.reference import assert_same_grads, decoded, randomize_adapter

RIGHT = "right"
_IDS, _LABELS = torch.randint(CLASSES, (2, 3, 5), generator=torch.Generator().manual_seed(0))
BATCH = {"ids": _IDS, "labels": _LABELS}


def transformed(name, **settings):
    plan = lorapass.Plan(rank=3, alpha=5, precision="fp32", **settings)
    model = lorapass.transform(build(name), plan)
    randomize_adapter(model)
    return model


def outcome(name, **settings):
    """`RIGHT`, or the reason of a refusal. A wrong result raises."""
    try:
        model = transformed(name, **settings)
        loss = lorapass.step(model, BATCH)
    except lorapass.LorapassError as error:
        return str(error)
    state = {key: value.requires_grad_() for key, value in lorapass.adapter_state(model).items()}
    expected = _merged(build(name), compiled_of(model).decisions, state)(**BATCH)
    expected.backward()
    assert abs(loss - expected) < 1e-4, name
    grads = {k: torch.zeros_like(v) if v.grad is None else v.grad for k, v in state.items()}
    assert_same_grads(lorapass.adapter_state(model, grads=True), grads)
    # A stage without an adapter has an empty parameter, for its optimizer.
    trained = [path for path, p in model.named_parameters() if p.requires_grad and p.numel()]
    assert all("_lora_" in path for path in trained)
    return RIGHT


def _merged(plain, decisions, state):
    plan = decisions.plan
    plain.requires_grad_(False)
    for site in (site for site in decisions.sites if site.rank):
        a, b = (state[f"base_model.model.{site.name}.lora_{half}.weight"] for half in "AB")
        layer = plain.get_submodule(site.name)
        layer._parameters["weight"] = decoded(layer.weight, plan) + plan.alpha / plan.rank * b @ a
    return plain


def check_slope_under_dropout(name, **settings):
    """Whatever masks a use of a weight gets, the gradient must be the slope of that same loss."""
    model = transformed(name, dropout=0.4, **settings)
    lorapass.step(model, BATCH)
    grads = lorapass.adapter_state(model, grads=True)
    norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()

    def loss_after_moving(distance):
        with torch.no_grad():
            for key, parameter in parameters_by_key(model).items():
                parameter += distance * grads[key] / norm
        compiled_of(model).dropout.steps = 0
        return lorapass.step(model, BATCH)

    slope = (loss_after_moving(2e-3) - loss_after_moving(-4e-3)) / 4e-3
    torch.testing.assert_close(slope, norm, rtol=5e-3, atol=0)
