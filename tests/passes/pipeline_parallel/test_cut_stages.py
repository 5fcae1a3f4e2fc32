import pytest
import torch
import torch.nn.functional as F
from torch import fx

from lorapass.errors import PlanError
from lorapass.passes.manager import run_passes
from lorapass.passes.pipeline_parallel.cut_stages import CutStages, sent_types
from tests.passes.programs import LOWERING, frozen, ops_of, program_of, tensor

INPUTS = [tensor(3, 8), frozen(6, 8), frozen(5, 6), frozen(6, 5)]


def network(x, first, second, third):
    early = F.linear(x, first)
    return (F.linear(F.linear(early, second).tanh(), third) + early).sum()


def cut(holders):
    """`holders` has the stage of each weight."""
    program, _ = program_of(network, INPUTS)
    weights = program.graph.find_nodes(op="placeholder")[1:]
    program.holders = {weight: (stage,) for weight, stage in zip(weights, holders, strict=True)}
    run_passes(program, [*LOWERING, CutStages(3)])
    return program.stages


def test_stages_in_turn_give_the_loss_and_pass_on_what_skips_one():
    stages, received = cut([0, 1, 2]), ()
    assert [ops_of(stage).count("lora_linears") for stage in stages] == [1, 1, 1]
    shapes = [sorted(each.shape for each in sent_types(stage)) for stage in stages]
    assert shapes == [[(3, 6)], [(3, 5), (3, 6)], [()]]
    for stage in stages:
        received = fx.GraphModule(stage.module, stage.graph)(*INPUTS, *received)
    torch.testing.assert_close(received, (network(*INPUTS),))


@pytest.mark.parametrize("holders", [[0, 2, 1], [0, 1, 1]])
def test_weights_that_do_not_follow_the_stages_are_refused(holders):
    with pytest.raises(PlanError, match="does not fit the pipeline stages"):
        cut(holders)


def test_no_cut_parts_a_write_to_an_input_from_its_readers():
    def scaled(x, scale, first, second):
        scale.mul_(2)
        return (F.linear(F.linear(x, first).tanh(), second) * scale).sum()

    program, _ = program_of(scaled, [INPUTS[0], torch.ones(5), *INPUTS[1:3]])
    *_, first, second = program.graph.find_nodes(op="placeholder")
    program.holders = {first: (0,), second: (1,)}
    with pytest.raises(PlanError, match="cannot be cut before"):
        run_passes(program, [*LOWERING, CutStages(2)])
