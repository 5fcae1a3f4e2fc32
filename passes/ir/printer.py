"""The IR as text: one line per op."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.ir.ops import has_trait, op_name, subgraph_of, traits_of
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import value_of
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait

# Dynamo spells an input's path into its name.
_PATH_NOISE = re.compile(
    r"^l_(function_)?_*(self|args_0|model|kwargs)?_?|(modules|parameters|buffers)_|_$", re.I
)


def format_program(program: Program) -> str:
    """A program's ops in order. The graph that an op holds is indented below it."""
    lines = []
    for node in program.nodes:
        if node.op != "placeholder":
            lines.append(format_node(node))
            if has_trait(node, Trait.REGION) and (body := subgraph_of(node)) is not None:
                lines += [f"    {line}" for line in format_program(Program(body)).splitlines()]
    return "\n".join(lines)


def format_node(node: fx.Node) -> str:
    """One line: `%name: dtype[sizes] = op<constants>(operands)`. `@` marks a token dim."""
    return NodeView.of(node).text()


class NodeView(NamedTuple):
    """A node's call and type at one time.

    Passes replace these parts and never change them, so references to them are enough.
    """

    node: fx.Node
    op: str
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    value: Any
    traits: Trait

    @classmethod
    def of(cls, node: fx.Node) -> "NodeView":
        op = op_name(node) or getattr(node.target, "__name__", str(node.target))
        return cls(node, op, node.target, node.args, node.kwargs, value_of(node), traits_of(node))

    def is_current(self) -> bool:
        """Whether no pass has changed the node since."""
        node = self.node
        is_same_call = node.target is self.target and node.args is self.args
        return is_same_call and node.kwargs is self.kwargs and value_of(node) is self.value

    def constants(self) -> str:
        return self.target.describe() if isinstance(self.target, Op) else ""

    def text(self) -> str:
        if self.node.op == "output":
            return f"return {_format(self.args[0])}"
        name = f"{self.op}<{constants}>" if (constants := self.constants()) else self.op
        args = self.args
        if name == "site_weight":  # An encoded site says nothing that the types do not.
            args = args[:4]
        elif self.target is getattr:  # The attribute is the op's name.
            args = args[:1]
        arguments = [*map(_format, args), *(f"{k}={_format(v)}" for k, v in self.kwargs.items())]
        result = "" if self.value is None else f": {_format(self.value)}"
        return f"{_format(self.node)}{result} = {name}({', '.join(arguments)})"


@functools.lru_cache(maxsize=2**14)
def input_label(name: str) -> str:
    """The name of a graph's input, without what Dynamo adds to its path."""
    return _PATH_NOISE.sub("", name)


# Printing an expression is slow, and a graph has only a few.
_format_size = functools.lru_cache(maxsize=2**10, typed=True)(str)


def _format(value: Any) -> str:
    if isinstance(value, fx.Node):
        is_input = value.op == "placeholder"
        return "%" + (input_label(value.name) if is_input else value.name)
    if isinstance(value, TensorType):
        tokens = value.token_dims or ()
        sizes = ("@" * (dim in tokens) + _format_size(size) for dim, size in enumerate(value.shape))
        return f"{_format(value.dtype)}[{', '.join(sizes)}]"
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_format, value))})"
    if isinstance(value, slice):
        bounds = (value.start, value.stop, *([] if value.step is None else [value.step]))
        return ":".join("" if bound is None else _format(bound) for bound in bounds)
    return "..." if value is Ellipsis else repr(value)
