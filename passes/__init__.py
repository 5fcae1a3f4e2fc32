"""The IR and the passes that rewrite it. The names here are all that a pass of your own needs.

A pass is an object with a `name` and a method `apply(program)`, which rewrites the program's graph
in place. `passes=` on `transform`, `load`, `backend`, `inspect` and `verify` puts it in the list:

    class CountOps:
        name = "count-ops"

        def apply(self, program: Program) -> None:
            print(collections.Counter(op_name(node) for node in program.nodes))

    lorapass.transform(model, passes=lambda standard: [*standard, CountOps()])
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorapass.passes.ir.edit import call, erase_unused, insert, replace
    from lorapass.passes.ir.operands import operands
    from lorapass.passes.ir.ops import has_trait, op_name
    from lorapass.passes.ir.program import Pass, Program
    from lorapass.passes.ir.target import Target
    from lorapass.passes.ir.values import is_tensor, type_of
    from lorapass.passes.pattern import ANY, Match, capture, op, through
    from lorapass.passes.rewrite import Rule, RulePass
    from lorapass.runtime.core.op import Op, declare
    from lorapass.runtime.core.tensor_type import TensorType
    from lorapass.runtime.core.traits import Trait

__all__ = [
    "ANY",
    "Match",
    "Op",
    "Pass",
    "Program",
    "Rule",
    "RulePass",
    "Target",
    "TensorType",
    "Trait",
    "call",
    "capture",
    "declare",
    "erase_unused",
    "has_trait",
    "insert",
    "is_tensor",
    "op",
    "op_name",
    "operands",
    "replace",
    "through",
    "type_of",
]

# Imported on first use, so that importing one pass does not import them all.
_NAMES_IN = {
    "passes.ir.edit": ("call", "erase_unused", "insert", "replace"),
    "passes.ir.operands": ("operands",),
    "passes.ir.ops": ("has_trait", "op_name"),
    "passes.pattern": ("ANY", "Match", "capture", "op", "through"),
    "passes.ir.program": ("Pass", "Program"),
    "passes.ir.target": ("Target",),
    "passes.ir.values": ("is_tensor", "type_of"),
    "passes.rewrite": ("Rule", "RulePass"),
    "runtime.core.op": ("Op", "declare"),
    "runtime.core.tensor_type": ("TensorType",),
    "runtime.core.traits": ("Trait",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_IN.items():
        if name in names:
            return getattr(importlib.import_module(f"lorapass.{module}"), name)
    raise AttributeError(f"module 'lorapass.passes' has no attribute {name!r}")
