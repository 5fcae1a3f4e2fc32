"""The matcher and its driver, on graphs that need no Dynamo trace."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from lorapass.errors import PassError
from lorapass.passes.ir.edit import call
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import annotate, type_of
from lorapass.passes.pattern import ANY, capture, op, through
from lorapass.passes.rewrite import Rule, RulePass, apply_rules
from lorapass.runtime.core.traits import Trait

X, Y = capture("x"), capture("y")


def inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, 3, generator=generator, requires_grad=True) for _ in range(2)]


def program_of(function):
    module = fx.symbolic_trace(function)
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*inputs())
    annotate(interpreter.env)
    return Program(module)


def match_result(pattern, function):
    return pattern.match(program_of(function).output.args[0])


MEAN = op("mean", X, dim=-1, keepdim=True)
SHAPES = {
    "operator": (op("add", X, Y), lambda a, b: a + b, True),
    "method": (op("add", X, Y), lambda a, b: a.add(b), True),
    "another op": (op("add", X, Y), lambda a, b: a - b, False),
    "one of several names": (op({"add", "sub"}, X, Y), lambda a, b: a - b, True),
    "unmentioned option": (X + Y, lambda a, b: torch.add(a, b, alpha=2), False),
    "unmentioned operand": (op("sum", X), lambda a, b: a.sum(0), False),
    "open end": (op("sum", X, ...), lambda a, b: a.sum(0, keepdim=True), True),
    "missing operand": (op("sum", X, ANY, ...), lambda a, b: a.sum(), False),
    "keywords by position": (MEAN, lambda a, b: a.mean(-1, True), True),
    "keywords by name": (MEAN, lambda a, b: a.mean(keepdim=True, dim=-1), True),
    "keyword left out": (MEAN, lambda a, b: a.mean(-1), False),
    "left out is None": (op("sum", X, dim=None), lambda a, b: a.sum(), True),
    "left out has its default": (op("sum", X, keepdim=False), lambda a, b: a.sum(), True),
    "unmentioned between": (op("sum", X, keepdim=True), lambda a, b: a.sum(0, True), False),
    "trait": (op(Trait.POINTWISE, ..., other=2), lambda a, b: a * 2, True),
    "trait without that operand": (op(Trait.POINTWISE, ..., other=2), lambda a, b: -a, False),
    "function": (op(torch.exp, X), lambda a, b: torch.exp(a), True),
    "commutative": (op("exp", X) * 2, lambda a, b: 2 * a.exp(), True),
    "not commutative": (X / 2, lambda a, b: 2 / a, False),
    "2 is 2.0": (X**2, lambda a, b: a.pow(2.0), True),
    "1 is not True": (X * True, lambda a, b: a * 1, False),
    "same name, same node": (X * X, lambda a, b: a * a, True),
    "same name, other node": (X * X, lambda a, b: a * b, False),
    "backtracks": (X * Y + op("exp", X), lambda a, b: a * b + b.exp(), True),
    "alternative": (-X | 1 - X, lambda a, b: 1 - a, True),
    "list": (op("cat", [-X, X], ...), lambda a, b: torch.cat((-a, a), 1), True),
    "longer list": (op("cat", [-X, X], ...), lambda a, b: torch.cat((-a, a, a), 1), False),
    "predicate": (X + capture("c", lambda c: isinstance(c, float)), lambda a, b: a + 1, False),
    "condition": ((X + Y).given(lambda m: m.x is not m.y), lambda a, b: a + a, False),
    "one reader": (op("exp", X).used_once() + Y, lambda a, b: a.exp() + b, True),
    "two readers": (op("exp", X).used_once() + Y, lambda a, b: (e := a.exp()) + e.sin(), False),
}


@pytest.mark.parametrize("case", SHAPES)
def test_what_a_pattern_matches(case):
    pattern, function, fits = SHAPES[case]
    assert (match_result(pattern, function) is not None) == fits


def test_a_match_has_captures_steps_and_inputs():
    activated = op("relu", X).tagged("kind", "relu") | op("tanh", X).tagged("kind", "tanh")
    match = match_result(activated * Y, lambda a, b: b * a.tanh())
    assert (match.x.name, match.y.name, match.kind, match.get("z")) == ("a", "b", "tanh", None)
    assert [step.name for step in match.steps] == ["mul", "tanh"]
    assert match.inputs == [match.y, match.x]
    with pytest.raises(AttributeError, match="no 'z'"):
        _ = match.z


def test_a_misspelt_operand_is_named():
    with pytest.raises(PassError, match=r"'dims' of sum_1, which has: x, dim"):
        match_result(op("sum", X, dims=0), lambda a, b: a.sum(0))


def test_through_takes_the_longest_chain_that_fits():
    def casts(a, b):
        return a.half().double().float()

    cast = op(Trait.CAST, ...)
    match = match_result(through(cast, X, "chain"), casts)
    assert match.x.name == "a"
    assert [op_name(step) for step in match.chain] == ["half", "double", "float"]
    assert len(match_result(through(cast, op("double", X), "chain"), casts).chain) == 1
    assert match_result(through(cast, X + Y, "chain"), lambda a, b: a + b).chain == ()


def swiglu(gate, up):
    return F.silu(gate) * up


def fuse(match):
    return call(match.root, swiglu, (match.x, match.y), type_of(match.root))


FUSE = RulePass("fuse-swiglu", [Rule(X * op("sigmoid", X) * Y, fuse)])


def test_a_rewrite_keeps_the_numbers_and_the_steps_that_others_read():
    def twice(a, b):
        share = a.sigmoid()
        inner = b * (share * a)
        return inner * inner.sigmoid() * b + share

    program = program_of(twice)
    FUSE.apply(program)
    program.module.recompile()
    calls = [op_name(node) or node.target for node in program.nodes if node.op.startswith("call")]
    assert calls == ["sigmoid", swiglu, swiglu, "add"]
    torch.testing.assert_close(program.module(*inputs()), twice(*inputs()))


def test_a_replaced_step_is_erased_though_it_is_not_declared_pure():
    program = program_of(lambda a, b: (a - a.mean().atan()) * b)
    pattern = (X - op("atan", op("mean", X))) * Y
    RulePass("fuse-centring", [Rule(pattern, fuse)]).apply(program)
    assert [node.target for node in program.nodes if node.op.startswith("call")] == [swiglu]


def returned(a, b):
    activated = a * a.sigmoid()
    return activated * b, activated


def written(a, b):
    gate = a + 1
    activated = gate * gate.sigmoid()
    gate.add_(1)
    return activated * b


def plain(a, b):
    return a * a.sigmoid() * b


@pytest.mark.parametrize(
    ("function", "reason"), [(returned, "returned"), (written, "in place"), (plain, "mode")]
)
def test_a_hazard_is_skipped_with_its_reason(function, reason):
    program = program_of(function)
    if function is plain:
        call(program.output.args[0], torch._C._set_grad_enabled, (True,), None)
    before = program.nodes
    FUSE.apply(program)
    assert program.nodes == before
    assert [(skip.by, reason in skip.reason) for skip in program.skipped] == [(FUSE.name, True)]


def test_the_first_rule_that_accepts_wins_and_erased_nodes_are_passed_over():
    def erase_reader(match):
        (reader,) = match.root.users
        reader.replace_all_uses_with(match.root)
        reader.graph.erase_node(reader)
        return match.root

    def fail(match):
        raise AssertionError(match.root)

    program = program_of(lambda a, b: a.relu().relu())
    relu = op("relu", ...)
    rules = [Rule(relu, lambda match: None), Rule(relu, erase_reader), Rule(relu, fail)]
    assert len(apply_rules(program, rules, FUSE)) == 1


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        (op("relu_", ...), 1),
        (op("relu", ...) | op("sigmoid", ...), 3),
        (through(op("sigmoid", ...), op("relu_", ...)), 2),
        (X, 7),
    ],
)
def test_a_rule_is_tried_wherever_its_pattern_fits(pattern, count):
    program = program_of(lambda a, b: F.relu(F.relu(F.relu(a), inplace=True).sigmoid()))
    matches = apply_rules(program, [Rule(pattern, lambda match: match.root, None)], FUSE)
    assert len(matches) == count
    assert [match.root for match in matches] == list(filter(pattern.match, program.nodes))
