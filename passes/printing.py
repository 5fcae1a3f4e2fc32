"""The IR as text: one line per op."""

import re
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir import Program, TensorType, value_of
from lorapass.passes.vocabulary import op_name
from lorapass.runtime.op import Op

# Dynamo spells an input's path into its name.
_PATH_NOISE = re.compile(
    r"^l_(function_)?_*(self|args_0|model|kwargs)?_?|(modules|parameters|buffers)_|_$", re.I
)


def format_program(program: Program) -> str:
    lines = []
    for node in program.nodes:
        if node.op != "placeholder":
            lines.append(format_node(node))
            if isinstance(body := getattr(node.target, "body", None), fx.GraphModule):
                lines += [f"    {line}" for line in format_program(Program(body)).splitlines()]
    return "\n".join(lines)


def format_node(node: fx.Node) -> str:
    if node.op == "output":
        return f"return {_format(node.args[0])}"
    name = op_name(node) or getattr(node.target, "__name__", str(node.target))
    if isinstance(node.target, Op) and (constants := node.target.describe()):
        name += f"<{constants}>"
    # An encoded site says nothing that the types do not.
    args = node.args[:4] if name == "site_weight" else node.args
    arguments = [*map(_format, args), *(f"{k}={_format(v)}" for k, v in node.kwargs.items())]
    value = value_of(node)
    kind = "" if value is None else f": {_format(value)}"
    return f"{_format(node)}{kind} = {name}({', '.join(arguments)})"


def _format(value: Any) -> str:
    if isinstance(value, fx.Node):
        is_input = value.op == "placeholder"
        return "%" + (_PATH_NOISE.sub("", value.name) if is_input else value.name)
    if isinstance(value, TensorType):
        return f"{_format(value.dtype)}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_format, value))})"
    if isinstance(value, slice):
        bounds = (value.start, value.stop, *([] if value.step is None else [value.step]))
        return ":".join("" if bound is None else _format(bound) for bound in bounds)
    return "..." if value is Ellipsis else repr(value)
