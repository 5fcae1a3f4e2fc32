"""Insert the ops that build token layouts, for the passes whose ops read one."""

from typing import Any

from torch import fx

from lorapass.passes.analysis.attention_mask import terms_of
from lorapass.passes.ir.edit import call, erase_unused, insert
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import tensor_inputs, type_of
from lorapass.runtime.ops.token_layout import BuildTokenLayout


class TokenLayouts:
    """Builds one layout for all the attentions that have the same mask and the same sizes."""

    def __init__(self, program: Program) -> None:
        self._program, self._sizes = program, Sizes(program)
        self._built: dict[Any, fx.Node] = {}
        self._mask_steps: set[fx.Node] = set()

    def of(self, attention: fx.Node) -> fx.Node:
        """The layout for torch's attention under a boolean mask. Ask for the earliest first."""
        mask, key = operands(attention).mask, operands(attention).key
        rows, _, queries, _ = type_of(attention).shape
        sizes = rows, queries, type_of(key).shape[2]
        if (mask, sizes) not in self._built:
            built = [self._size(size, attention) for size in sizes]
            self._built[mask, sizes] = self._layout(attention, mask, built)
        return self._built[mask, sizes]

    def erase_unread_masks(self) -> None:
        """Erase what formed the masks that only their terms stand for now."""
        erase_unused(self._program, also=self._mask_steps.__contains__)

    def _layout(self, before: fx.Node, mask: fx.Node, sizes: list[Any]) -> fx.Node:
        if (terms := terms_of(mask)) is None:
            return insert(before, BuildTokenLayout(), sizes, [], [], mask)
        self._mask_steps.update(terms.steps)
        op = BuildTokenLayout(tuple(relation for _, relation, _ in terms.comparisons))
        compared = [vector for key, _, query in terms.comparisons for vector in (key, query)]
        return insert(before, op, sizes, terms.flags, compared)

    def _size(self, size: Any, attention: fx.Node) -> Any:
        if self._sizes.can_build(size):
            return self._sizes.build(size)
        # It depends on data, so only the operands know it.
        holder = next(each for each in tensor_inputs(attention) if size in type_of(each).shape)
        return call(attention, "size", (holder, type_of(holder).shape.index(size)), size)
