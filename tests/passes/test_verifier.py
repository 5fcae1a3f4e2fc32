"""The IR before and after single passes, and the verifier against broken ones."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lorapass
from lorapass.errors import PassError
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.values import type_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        hidden = F.dropout(F.silu(self.gate(x)) * self.up(x.to(x.dtype)), 0.0)
        return x + self.down(hidden)


def ops_around(name, **settings):
    text = lorapass.inspect(Block(), lorapass.Plan(**settings)).graph_text(name)
    return [
        [line.partition(" = ")[2].split("(")[0].split("<")[0] for line in half.splitlines()[1:-1]]
        for half in text.split("\n\n")
    ]


def test_simplify_drops_identities():
    before, after = ops_around("simplify")
    assert [op for op in before if op not in after] == ["to", "dropout"]


def test_lowering_joins_each_weight_with_its_matmul():
    before, after = ops_around("lower-linears")
    assert before.count("site_weight") == before.count("lifted_linear") == 3
    assert after.count("lora_linears") == 3
    assert not {"site_weight", "lifted_linear"} & set(after)


def test_siblings_become_one_op():
    _, after = ops_around("fuse-siblings")
    assert after == [
        *("lora_linears", "getitem", "silu", "getitem", "mul"),
        *("lora_linears", "getitem", "add"),
    ]


def test_recompute_wraps_the_block_only_when_asked():
    assert "recomputed" in ops_around("recompute", recompute="full")[1]
    before, after = ops_around("recompute")
    assert before == after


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
    def with_broken_pass(passes):
        at = [step.name for step in passes].index("fuse-siblings") + 1
        return [*passes[:at], Broken(damage), *passes[at:]]

    with pytest.raises(PassError, match=f"after broken: .*{message}"):
        lorapass.inspect(Block(), passes=with_broken_pass)
