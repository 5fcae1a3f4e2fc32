"""The plan for a graph whose adapters are another library's, as those of a PEFT model are."""

from typing import Any

from lorapass.config.plan import Plan
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.runtime.core.tensor_type import HALF_DTYPES


def foreign_plan(program: Program, **settings: Any) -> Plan:
    """A plan of these settings. Without a `precision`, a graph that is all in fp32 stays so."""
    is_half = any(is_tensor(node) and type_of(node).dtype in HALF_DTYPES for node in program.nodes)
    return Plan(**{"precision": "auto" if is_half else "fp32", **settings})
