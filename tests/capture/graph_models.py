"""The ways to make a graph module, and small models to make them of."""

import copy

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.export import Dim
from torch.utils._pytree import tree_map

from tests.support.models import randomized


def exported(model, args=(), kwargs=None, dynamic_dims=(0,), **options):
    """A program of a copy of `model`, in which those dims of every input are dynamic."""
    inputs = (*args, *(kwargs or {}).values())
    dims = dict.fromkeys(dynamic_dims, Dim.AUTO)
    shapes = tree_map(lambda _: dims, inputs) if dims else None
    return torch.export.export(copy.deepcopy(model), args, kwargs, dynamic_shapes=shapes, **options)


FRONT_ENDS = {
    "symbolic": lambda model, *_, **__: fx.symbolic_trace(copy.deepcopy(model)),
    "export": lambda *args, **kwargs: exported(*args, **kwargs).module(),
    "strict": lambda *args, **kwargs: exported(*args, **kwargs, strict=True).module(),
    "decomposed": lambda *args, **kwargs: exported(*args, **kwargs).run_decompositions().module(),
    "unflattened": lambda *args, **kwargs: torch.export.unflatten(exported(*args, **kwargs)),
}


class OwnLinear(nn.Linear):
    """A subclass, which `symbolic_trace` traces through."""


class Gated(nn.Module):
    """Two linears on one input, one of them called twice, and outputs that are no loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up = nn.Linear(32, 48), OwnLinear(32, 48, bias=False)
        self.down, self.norm = nn.Linear(48, 32), nn.LayerNorm(32)
        self.register_buffer("shift", torch.linspace(-1, 1, 32), persistent=False)
        randomized(self)

    def forward(self, x):
        hidden = self.norm(x + self.down(F.silu(self.gate(x)) * self.up(x)))
        return {"hidden": hidden + self.shift, "more": (self.gate(hidden)[..., 1:],)}


class Noisy(nn.Module):
    """What a graph bakes in: dropout, and the statistics of a batch norm."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(32, 40), nn.BatchNorm1d(40), nn.Linear(40, 8)

    def forward(self, x):
        hidden = F.dropout(self.norm(self.first(x)).tanh(), 0.5, self.training)
        return self.last(hidden).square().mean()


def features(*shape):
    return torch.randn(*shape, 32, generator=torch.Generator().manual_seed(0))
