"""The token dims in types, and what is said to work token by token, against what tensors do."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from lorapass.passes.analysis.token_dims import is_tokenwise, mark_token_dims
from lorapass.passes.ir.edit import call
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import annotate, type_of
from lorapass.passes.manager import run_passes

ROWS, LENGTH, WIDTH = 2, 6, 12


def marked(function, *inputs):
    """The program of `function`, with its token dims."""
    module = fx.symbolic_trace(function)
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*inputs)
    annotate(interpreter.env)
    program = Program(module)
    mark_token_dims(program)
    return program


def after_a_linear(step):
    inputs = torch.ones(ROWS, LENGTH, WIDTH), torch.eye(WIDTH)
    return marked(lambda x, weight: step(F.linear(x, weight)), *inputs)


CARRIED = {
    "heads": (lambda x: x.view(ROWS, LENGTH, 3, 4).transpose(1, 2), (0, 2)),
    "flattened": (lambda x: x.flatten(0, 1), (0,)),
    "regrouped": (lambda x: x.reshape(3, 4, WIDTH), (0, 1)),
    "length first": (lambda x: x.permute(1, 2, 0), (2, 0)),
    "repeated": (lambda x: x[:, None].expand(ROWS, 5, LENGTH, WIDTH), (0, 2)),
    "halves": (lambda x: x.chunk(2, -1)[1], (0, 1)),
    "stacked": (lambda x: torch.stack([x, x]), (1, 2)),
    "swapped by keyword": (lambda x: x.swapaxes(axis0=1, axis1=2), (0, 2)),
    "one feature": (lambda x: x[..., 3], (0, 1)),
    "mean of features": (lambda x: x.mT.mean(1), (0, 1)),
}
LOST = {
    "sum over tokens": lambda x: x.cumsum(1),
    "shifted": lambda x: x[:, 1:],
    "rolled": lambda x: x.roll(1, 1),
    "merged with features": lambda x: x.view(ROWS, -1),
    "rows reordered": lambda x: x[[1, 0]],
    "joined along tokens": lambda x: torch.cat([x, x], 1),
    "normalized whole": lambda x: F.layer_norm(x, x.shape[1:]),
    "turned at a computed dim": lambda x: x.transpose(1, x.dim() - 1),
    "stacked at a computed dim": lambda x: torch.stack([x, x], x.dim()),
}


@pytest.mark.parametrize("case", CARRIED)
def test_token_dims_are_where_the_tokens_are(case):
    step, dims = CARRIED[case]
    (result,) = after_a_linear(step).output.all_input_nodes
    assert type_of(result).token_dims == dims
    numbers = torch.arange(ROWS * LENGTH, dtype=torch.float32).view(ROWS, LENGTH, 1)
    moved = step(numbers.repeat(1, 1, WIDTH)).movedim(dims, tuple(range(len(dims))))
    by_token = moved.reshape(math.prod(moved.shape[: len(dims)]), -1)
    assert torch.equal(by_token, numbers.view(-1, 1).expand_as(by_token))


@pytest.mark.parametrize("case", LOST)
def test_an_op_that_mixes_or_moves_tokens_is_not_tokenwise(case):
    (result,) = after_a_linear(LOST[case]).output.all_input_nodes
    assert type_of(result).token_dims is None
    assert not is_tokenwise(result, result.all_input_nodes[0])


def test_a_linear_marks_what_leads_to_it_and_no_weight():
    def function(ids, table, scale, weight):
        mixed = (F.embedding(ids, table) * scale).cumsum(1)
        return F.linear(mixed + F.embedding(ids, table), weight)

    ids, square = torch.zeros(1, LENGTH, dtype=torch.int64), torch.ones(LENGTH, LENGTH)
    program = marked(function, ids, square, square[0], square.clone())
    assert [type_of(node).token_dims for node in program.nodes[:4]] == [(1,), None, None, None]
    (cumsum,) = program.graph.find_nodes(op="call_method", target="cumsum")
    assert type_of(cumsum).token_dims == (1,)
    assert not is_tokenwise(cumsum, cumsum.args[0])


def test_a_gate_for_each_row_does_not_hide_the_tokens_that_it_multiplies():
    def function(gate, x, weight):
        return F.linear(gate, weight) * F.linear(x, weight)

    inputs = torch.ones(ROWS, 1, WIDTH), torch.ones(ROWS, LENGTH, WIDTH), torch.eye(WIDTH)
    (result,) = marked(function, *inputs).output.all_input_nodes
    assert type_of(result).token_dims == (0, 1)


def test_an_op_may_name_a_dim_of_a_tensor_that_has_none():
    def function(x, weight):
        total = F.linear(x, weight).sum(0)
        return total.mean(-1), total.transpose(0, 0)

    program = marked(function, torch.ones(WIDTH), torch.eye(WIDTH))
    assert [type_of(each).token_dims for each in program.output.all_input_nodes] == [None, None]


@dataclass(frozen=True)
class TransposeTwice:
    name = "transpose-twice"

    def apply(self, program):
        (result,) = program.output.all_input_nodes
        turned_type = type_of(result).but(shape=(ROWS, WIDTH, LENGTH))
        turned = call(program.output, "transpose", (result, 1, 2), turned_type)
        back = call(program.output, "transpose", (turned, 1, 2), type_of(result))
        program.output.replace_input_with(result, back)


def test_a_node_that_a_pass_inserts_is_marked():
    program = after_a_linear(torch.relu)
    run_passes(program, [TransposeTwice()])
    assert [type_of(node).token_dims for node in program.nodes[-3:-1]] == [(0, 2), (0, 1)]
