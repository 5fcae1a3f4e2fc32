"""The verifier stops a pass that breaks the graph."""

from dataclasses import dataclass

import pytest
import sympy
import torch
import torch.nn.functional as F

from lorapass.errors import PassError
from lorapass.passes.fuse.fuse_siblings import FuseSiblings
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.values import type_of
from lorapass.passes.verifier import Verifier
from tests.passes.programs import LOWERING, BoundLinear, rewrite, tensor

GATE, UP, DOWN = BoundLinear(8, 12), BoundLinear(8, 12), BoundLinear(12, 8)


def block(x):
    return x + DOWN(F.silu(GATE(x)) * UP(x))


def drop_a_branch(program):
    (product,) = (node for node in program.nodes if op_name(node) == "add")
    product.args = (product.args[0], product.args[0])


def swap_two_weights(program):
    first, *_, last = (node for node in program.nodes if op_name(node) == "lora_linears")
    first.update_arg(1, [last.args[1][0], first.args[1][1]])


def use_before_definition(program):
    (last,) = (node for node in program.nodes if op_name(node) == "add")
    next(node for node in program.nodes if op_name(node) == "lora_linears").prepend(last)


def change_the_result(program):
    (result,) = program.output.all_input_nodes
    result.meta["value"] = type_of(result).but(dtype=torch.float16)


@dataclass(frozen=True)
class Broken:
    apply: object
    name = "broken"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_branch, "no longer reaches any result"),
        (swap_two_weights, "does not fit the weight"),
        (use_before_definition, "before it has been defined"),
        (change_the_result, "the graph returns"),
    ],
)
def test_the_verifier_stops_a_broken_pass(damage, message):
    with pytest.raises(PassError, match=f"after broken: .*{message}"):
        rewrite(block, [tensor(2, 8)], *LOWERING, FuseSiblings(), Broken(damage))


@pytest.mark.parametrize("width", [6, 64, 1000, 4096])
def test_a_length_that_is_spelt_in_whole_blocks_is_that_length(width):
    program, length = rewrite(UP, [tensor(2, 8)], *LOWERING).program, sympy.Symbol("length")
    (x, *_), (result,) = program.nodes, program.output.all_input_nodes
    result.meta["value"] = type_of(result).but(shape=(length, 12))
    result.args[0].meta["value"] = (type_of(result),)
    x.meta["value"] = type_of(x).but(shape=(width * (length // width), 8))
    Verifier(program).check("blocks")
    x.meta["value"] = type_of(x).but(shape=(length // width, 8))
    with pytest.raises(PassError, match="does not follow from its operands"):
        Verifier(program).check("blocks")


def test_a_pass_may_insert_a_module_and_a_constant():
    class UseModule:
        name = "use-module"

        def apply(self, program):
            program.module.add_submodule("norm", torch.nn.LayerNorm(8))
            program.module.register_buffer("ones", torch.ones(8))
            (old,) = (node for node in program.nodes if op_name(node) == "layer_norm")
            with program.graph.inserting_before(old):
                normed = program.graph.call_module("norm", old.args[:1])
                new = program.graph.call_function(
                    torch.mul, (normed, program.graph.get_attr("ones"))
                )
            old.replace_all_uses_with(new)
            program.graph.erase_node(old)

    rewrite(lambda x: F.layer_norm(x, (8,)), [tensor(2, 3, 8)], UseModule())
