"""The independent reference: plain autograd on bitsandbytes' decoded weights."""

import copy

import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from transformers.pytorch_utils import Conv1D

import lorapass
from lorapass.adapters.keys import parameters_by_key
from lorapass.execution.compiled_model import compiled_of
from lorapass.runtime.random.dropout_keys import stable_hash
from lorapass.verifying.reference import decoded, dropout_factors


def randomize_adapter(model):
    """With B = 0, every gradient of A would be 0 and match anything."""
    with torch.no_grad():
        for key, parameter in parameters_by_key(model).items():
            generator = torch.Generator().manual_seed(stable_hash(key))
            parameter.copy_(0.05 * torch.randn(parameter.shape, generator=generator))


def masks_of_step(step, probability, seed=0):
    """The masks of one process that takes the whole batch at once."""
    return lambda name, x: dropout_factors(name, x, probability, seed, step)


class _StackDelta(nn.Module):
    def __init__(self, a, b, scale, result):
        super().__init__()
        self.a, self.b, self.scale, self.result = a, b, scale, result

    def forward(self, stack):
        a, b = self.a.unflatten(0, (len(stack), -1)), self.b.unflatten(1, (-1, len(stack)))
        return stack + self.scale * torch.einsum(f"ore,eri->{self.result}", b, a)


def stacks_of(model):
    """What a transformed model takes for stacked experts, as `Reference` wants it."""
    sites = compiled_of(model).decisions.sites
    return {each.parameter: each.site.transposed for each in sites if each.site.experts}


class Reference:
    """An fp32 copy of `plain` with the adapter in `state`, added by forward hooks.

    `mask_of(name, x)` gives a site's dropout mask. `stacks` has the paths of stacked experts, and
    whether each stands as `[experts, in, out]`.
    """

    def __init__(self, plain, state, plan, unquantized=("lm_head",), stacks=None):
        self.model = copy.deepcopy(plain).float().requires_grad_(False)
        self.state = {key: value.clone().requires_grad_() for key, value in state.items()}
        self.scale, self.mask_of = plan.alpha / plan.rank, None
        seen = set()
        for name, module in self.model.named_modules():
            if not isinstance(module, nn.Linear | Conv1D):
                continue
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            if not name.endswith(tuple(unquantized)) and id(module.weight) not in seen:
                weight.copy_(decoded(weight.contiguous(), plan))
            seen.add(id(module.weight))
            if f"base_model.model.{name}.lora_A.weight" in state:
                module.register_forward_hook(self._hook(name))
        for owner in dict.fromkeys(path.rpartition(".")[0] for path in stacks or ()):
            self._adapt_stacks(owner, stacks, plan)

    def _adapt_stacks(self, owner, stacks, plan):
        """In PEFT's keys and layout. Of a module's stacks, all are adapted or none."""
        module, key = self.model.get_submodule(owner), f"base_model.model.{owner}".rstrip(".")
        for name, stack in reversed(list(module.named_parameters(recurse=False))):
            if (path := f"{owner}.{name}".lstrip(".")) not in stacks:
                continue
            for matrix in stack.mT if stacks[path] else stack:
                matrix.copy_(decoded(matrix.contiguous(), plan))
            if f"{key}.lora_A.weight" in self.state:
                a, b = (self.state[f"{key}.lora_{half}.weight"] for half in "AB")
                result = "eio" if getattr(module, "is_transposed", False) else "eoi"
                register_parametrization(module, name, _StackDelta(a, b, self.scale, result))
            key += ".base_layer"

    def _hook(self, name):
        a, b = (self.state[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
        magnitude = self.state.get(f"base_model.model.{name}.lora_magnitude_vector")

        def add_adapter(module, inputs, output):
            x = inputs[0] if self.mask_of is None else inputs[0] * self.mask_of(name, inputs[0])
            change = self.scale * (x @ a.T) @ b.T
            if magnitude is None:
                return output + change
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            factor = magnitude / (weight + self.scale * b @ a).detach().norm(dim=1)
            return output + (factor - 1) * (x @ weight.T) + factor * change

        return add_adapter

    def step(self, batch):
        output = self.model(**batch)
        loss = output if isinstance(output, torch.Tensor) else output["loss"]
        loss.backward()
        return loss.detach()

    @property
    def grads(self):
        return {
            key: torch.zeros_like(value) if value.grad is None else value.grad
            for key, value in self.state.items()
        }


def transformed_pair(plain, unquantized=("lm_head",), example=None, **settings):
    """A transformed copy of `plain` with a random adapter, and its reference."""
    plan = lorapass.Plan(**{"rank": 4, "alpha": 6, "precision": "fp32", **settings})
    model = lorapass.transform(copy.deepcopy(plain), plan, example=example)
    randomize_adapter(model)
    state = lorapass.adapter_state(model)
    return model, Reference(plain, state, plan, unquantized, stacks_of(model))


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-12))


def assert_same_grads(actual, expected, tolerance=2e-3):
    assert actual.keys() == expected.keys()
    assert sum(bool(grad.any()) for grad in expected.values()) > len(expected) / 2
    errors = {key: relative_error(actual[key], expected[key]) for key in expected}
    wrong = {key: error for key, error in errors.items() if not error <= tolerance}
    assert not wrong


def assert_same_step(model, reference, batch):
    """One more step on both: gradients accumulate from call to call."""
    assert abs(lorapass.step(model, batch) - reference.step(batch)) < 1e-4
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)
