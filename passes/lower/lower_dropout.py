"""Run the model's own dropout natively, with the masks that torch would draw."""

from dataclasses import dataclass

from torch import fx

from lorapass.passes.analysis.kernel_operands import is_kernel_operand
from lorapass.passes.ir.edit import call, insert, replace
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_row_major, type_of
from lorapass.passes.pattern import capture, op
from lorapass.runtime.ops.kept_bits import KeptOnly, draw_kept_bits

_PROBABILITY = capture("p", lambda p: isinstance(p, float) and 0 < p < 1)
_DROPOUT = op("dropout", ..., x=capture("x"), p=_PROBABILITY, training=True)


@dataclass(frozen=True)
class LowerDropout:
    """Replaces each dropout by the draw of its mask as bits, and the op that applies those."""

    name = "lower-dropout"

    def apply(self, program: Program) -> None:
        target, sizes = program.target, Sizes(program)
        for node in program.nodes if target.has_cpu_kernels else ():
            if (match := _DROPOUT.match(node)) is None or not _is_drawn_by_rows(node):
                continue
            is_readable = all(is_kernel_operand(each, target) for each in (node, match.x))
            if is_readable and (shape := type_of(node).shape) and sizes.can_build(shape):
                bits = insert(node, draw_kept_bits, sizes.build(shape), match.p, target.kernel)
                kept_only = KeptOnly(target.kernel, match.p)
                replace(node, call(node, kept_only, (match.x, bits), type_of(node)))


def _is_drawn_by_rows(dropout: fx.Node) -> bool:
    """torch draws in the order in which the traced tensor lies in memory."""
    if (example := dropout.meta.get("example_value")) is None:
        return True  # A dry run has no strides, and its graph is only inspected.
    return is_row_major(example)
