"""Every op has its rules, operands are found by name, and inserted nodes get their types."""

import importlib
import inspect
import operator
from pathlib import Path

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import fx

import lorapass.runtime
from lorapass.errors import PassError
from lorapass.passes.ir.edit import insert, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name, op_of, traits_of
from lorapass.passes.ir.torch_ops import is_torch_name, torch_op
from lorapass.passes.ir.values import value_of
from lorapass.runtime.core.op import OUR_FUNCTIONS, Declaration, Op, missing_rules
from lorapass.runtime.core.tensor_type import TensorType, shard_of
from lorapass.runtime.core.traits import Trait

ROWS, LENGTH = sympy.symbols("s0 s1", integer=True, positive=True)
HIDDEN = TensorType((ROWS, LENGTH, 8), torch.bfloat16, requires_grad=True)


def our_ops():
    """The classes and the declared functions in all of `runtime`, by name."""
    root = Path(lorapass.runtime.__file__).parent
    for path in root.rglob("[!_]*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        if parts[0] != "kernels":
            importlib.import_module(".".join(("lorapass.runtime", *parts)))
    found, waiting = dict(OUR_FUNCTIONS), [Op]
    while waiting:
        waiting += (cls := waiting.pop()).__subclasses__()
        if cls.__module__.startswith("lorapass.") and cls.__call__ is not Op.__call__:
            found[cls.__name__] = cls
    return found


def test_every_op_has_every_rule():
    ops = our_ops()
    assert {"LoraLinears", "HeadLoss", "site_weight"} <= ops.keys()
    assert not {name: missing for name, op in ops.items() if (missing := missing_rules(op))}


def test_no_op_borrows_a_name():
    classes = [op for op in our_ops().values() if not isinstance(op, Declaration)]
    names = [object.__new__(cls).__name__ for cls in classes] + list(OUR_FUNCTIONS)
    assert len(set(names)) == len(names)
    assert not any(map(is_torch_name, names))


def test_a_rule_is_missing_until_it_is_written_or_a_trait_supplies_it():
    class Bare(Op):
        pass

    class Local(Op):
        traits = Trait.RANK_LOCAL

        def cost(self, call, rank): ...

    class Pointwise(Op):
        traits = Trait.POINTWISE

    assert missing_rules(Bare) == ["result_type", "layouts", "collectives", "cost"]
    assert missing_rules(Local) == ["result_type"]
    assert missing_rules(Pointwise) == []


def test_the_table_has_torchs_operands_in_torchs_order():
    functions = {n: f for n, f in vars(F).items() if inspect.isfunction(f) and is_torch_name(n)}
    assert {"layer_norm", "cross_entropy", "embedding", "dropout"} <= functions.keys()
    for name, function in functions.items():
        parameters = list(inspect.signature(function).parameters)
        for operand in torch_op(name).signature.values():
            if operand.position is not None and not operand.is_variadic:
                assert parameters[operand.position] in operand.keywords, name


def inputs(*types):
    """Typed inputs of a new graph, and its output node."""
    graph = fx.Graph()
    nodes = [graph.placeholder(f"input_{at}") for at in range(len(types))]
    for node, tensor_type in zip(nodes, types, strict=True):
        node.meta["value"] = tensor_type
    return *nodes, graph.output(())


def node_of(target, *args, **kwargs):
    return fx.Graph().create_node(
        "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
    )


@pytest.mark.parametrize(
    ("args", "kwargs", "dim"),
    [((1, 2), {}, 2), ((1,), {"dim": 2}, 2), ((), {"input": 1, "axis": 2}, 2), ((1,), {}, None)],
)
def test_an_operand_is_read_and_assigned_however_it_is_spelt(args, kwargs, dim):
    node = node_of(torch.sum, *args, **kwargs)
    assert (operands(node).x, operands(node).dim, operands(node).keepdim) == (1, dim, False)
    operands(node).x, operands(node).dim, operands(node).keepdim = torch.ones(2, 3), 1, True
    assert torch.sum(*node.args, **node.kwargs).tolist() == [[3], [3]]
    with pytest.raises(AttributeError, match="and no mask"):
        operands(node).mask = None


def test_spellings_share_one_op():
    spellings = (operator.truediv, torch.div, torch.true_divide, "divide", "__truediv__")
    assert {op_of(node_of(target, 1, 2)) for target in spellings} == {torch_op("div")}
    for node in (node_of("relu_", 1), node_of(F.relu, 1, True), node_of(F.relu, 1, inplace=True)):
        assert has_trait(node, Trait.IN_PLACE) and not has_trait(node, Trait.PURE)


@pytest.mark.parametrize(
    "target",
    [torch.randn_like, torch.multinomial, "normal_", torch.poisson, F.dropout2d, F.dropout],
)
def test_an_op_that_draws_is_random(target):
    assert has_trait(node_of(target, 1), Trait.RANDOM)
    assert not has_trait(node_of(target, 1), Trait.PURE)


def test_a_random_op_is_neither_divided_nor_erased():
    class Noise(Op):
        traits = Trait.POINTWISE | Trait.RANDOM

    assert not traits_of(node_of(Noise())) & (Trait.ELEMENTWISE | Trait.POINTWISE | Trait.PURE)


def test_another_function_or_op_is_not_taken_for_torchs_by_its_name():
    def silu(x): ...

    class Silu(Op):
        traits = Trait.POINTWISE

    assert [op_name(node_of(each)) for each in (F.silu, silu, Silu())] == [
        "silu",
        "",
        "custom_silu",
    ]


class Scaled(Op):
    traits = Trait.POINTWISE

    def __call__(self, x, scale):
        return x * scale


@pytest.mark.parametrize("shape", [(), (8,), (LENGTH, 1), (4, 1, 1, 8)])
def test_a_trait_gives_the_type_that_torch_does(shape):
    x, scale, end = inputs(HIDDEN, TensorType(shape, torch.float32))
    by_rule, by_torch = (value_of(insert(end, op, x, scale)) for op in (Scaled(), torch.mul))
    assert by_rule == by_torch
    assert by_rule.shape[-3:] == HIDDEN.shape and by_rule.requires_grad


def test_a_replacement_is_written_to_as_the_original_was():
    x, end = inputs(HIDDEN)
    old = insert(end, torch.mul, x, 2)
    old.meta["value"] = HIDDEN.but(mutated=True)
    replace(old, new := insert(end, Scaled(), x, 2))
    assert value_of(new).mutated


def test_a_plain_function_is_typed_by_a_run_without_data():
    shard = HIDDEN.but(shape=(1, shard_of(ROWS * LENGTH), 8))
    x, own, end = inputs(HIDDEN, shard)
    flat, largest = value_of(insert(end, lambda x: (x.flatten(0, 1).float(), x.argmax(-1)), x))
    assert flat == TensorType((ROWS * LENGTH, 8), torch.float32, requires_grad=True)
    assert largest == TensorType((ROWS, LENGTH), torch.int64)
    assert value_of(insert(end, torch.tanh, own)) == shard
    with pytest.raises(PassError, match="give the op a `result_type`"):
        insert(end, lambda x: x[:, 1:], x)
