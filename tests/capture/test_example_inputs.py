"""The forms in which an example or a batch may be given."""

import dataclasses

import pytest
import torch
from torch import nn

import lorapass
from tests.capture.graph_models import features


@dataclasses.dataclass
class Output:
    values: torch.Tensor
    count: int


class Unnamed(nn.Module):
    """Its arguments have no names, so no guess runs, and only a dry run shows its linear."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(features(8))

    def forward(self, *inputs):
        return Output(sum(inputs) @ self.matrix.T, len(inputs))


@pytest.mark.parametrize("example", [(features(3), features(3)), [features(3)], features(3)])
def test_an_example_may_be_positional(example):
    model = lorapass.transform(Unnamed(), example=example)
    assert "base_model.model.matrix.lora_A.weight" in lorapass.adapter_state(model)


def test_any_other_example_is_refused():
    with pytest.raises(lorapass.LorapassError, match="tuple of arguments, not a str"):
        lorapass.transform(Unnamed(), example="hello")


def test_verify_differentiates_outputs_and_runs_the_given_passes():
    class Doubling:
        name = "doubling"

        def apply(self, program):
            (result,) = program.output.args[0]
            with program.graph.inserting_before(program.output):
                program.output.args = ((program.graph.call_function(torch.mul, (result, 2)),),)

    plan, batch = lorapass.Plan(precision="fp32"), (features(3), features(3))
    assert lorapass.verify(Unnamed(), plan, batch=batch)
    assert not lorapass.verify(Unnamed(), plan, example=batch, passes=lambda p: [Doubling(), *p])
