"""A module under `Traced` with no passes, checked against plain autograd."""

import copy

import pytest
import torch

from lorapass.capture.dynamo import Traced
from lorapass.capture.dynamo.traced import KNOWN_TORCH

needs_known_torch = pytest.mark.skipif(
    not torch.__version__.startswith(KNOWN_TORCH), reason="other versions trace as Dynamo does"
)


class Checked:
    """`model`, traced, and a copy that runs as it is. `graphs` has what the backend received."""

    def __init__(self, model):
        self.model, self.plain = model, copy.deepcopy(model)
        self.graphs = []
        self._traced = Traced(model.forward, self._backend)

    def _backend(self, module, inputs):
        self.graphs.append(module)
        return module.forward

    def change(self, edit):
        edit(self.model)
        edit(self.plain)

    def check(self, rows=3, tokens=5):
        x = torch.randn(rows, tokens, 4, generator=torch.Generator().manual_seed(rows + tokens))
        results = []
        for model, call in ((self.model, self._traced), (self.plain, self.plain)):
            model.zero_grad()
            torch.manual_seed(0)
            output = call(x.clone())
            output.square().sum().backward()
            gradients = {name: each.grad for name, each in model.named_parameters()}
            results.append((output, gradients, dict(model.named_buffers())))
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
