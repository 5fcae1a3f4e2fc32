"""Let the ops around a GPU's linears write where the linears' products read, and the other way."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.analysis.aliasing import outlives_no_grad
from lorapass.passes.analysis.kernel_operands import relax_views
from lorapass.passes.ir.operands import operands, sites_of
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tuple_item, type_of, types_in
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels.wide_rows import Columns
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.linear.site import activation_dtype
from lorapass.runtime.ops.pointwise import FrozenRmsNorm, GatedActivation
from lorapass.runtime.ops.rotary_pair import RotaryPair

# A GPU's attention kernels fault on an operand whose address is no multiple of this.
_VECTOR_BYTES = 16


@dataclass(frozen=True)
class ShareRows:
    """Gives neighbours their columns of one wide matrix, which saves copies and launches.

    A norm or a gate writes `x` of `[x h]`. A gate or a rotary pair writes gradients of `[g1 g2 u]`.
    Linears that share an input write their results with one product.
    """

    name = "share-rows"

    def apply(self, program: Program) -> None:
        found = [node for node in program.nodes if isinstance(node.target, LoraLinears)]
        for linears in found:
            _share_input(linears)
            _share_results(linears)
        if found:
            relax_views(program)


def _share_input(linears: Any) -> None:
    x = operands(linears).x
    is_producer = isinstance(x.target, FrozenRmsNorm | GatedActivation) and len(x.users) == 1
    is_ready = type_of(x).dtype == activation_dtype(linears.target.compute_dtype)
    width, ranks = type_of(x).shape[-1], _ranks_of(linears)
    if is_producer and is_ready and ranks and type(width) is int and type_of(x).ndim < 4:
        x.target = dataclasses.replace(x.target, result_in=Columns((width,), (0,), ranks))


def _share_results(linears: Any) -> None:
    dtype = activation_dtype(linears.target.compute_dtype)
    widths = tuple(site.format.rows for site in linears.target.sites)
    is_plain = all(each.dtype == dtype and not each.mutated for each in types_in(linears))
    if len(widths) < 2 or not is_plain or len(linears.users) != len(widths):
        return
    # By each result's last view: its number, and the views that lead there.
    ends = {
        chain[-1]: (item[1], chain)
        for result in linears.users
        if (item := tuple_item(result)) and (chain := _views_of(result))
    }
    readers = {reader for end in ends for reader in end.users}
    for reader in readers:
        pair: Any = reader.args[:2]
        if not isinstance(reader.target, GatedActivation | RotaryPair) or pair[0] is pair[1]:
            continue
        if not all(each in ends and len(each.users) == 1 for each in pair):
            continue
        slots, chains = zip(*(ends[each] for each in pair), strict=True)
        columns = Columns(widths, slots, _ranks_of(linears))
        if isinstance(reader.target, GatedActivation):
            if all(len(chain) == 1 for chain in chains):
                reader.target = dataclasses.replace(reader.target, gradients_in=columns)
        # A region that began between them would turn its input a second time.
        elif all(map(_splits_heads, chains)) and _mark_of(reader) == _mark_of(linears):
            reader.target = RotaryPair(columns)
    is_aligned = not any(width * dtype.itemsize % _VECTOR_BYTES for width in widths[:-1])
    # One result that is saved would keep the others' memory too.
    if is_aligned and all(map(_keeps_its_operands, readers)):
        linears.target = dataclasses.replace(linears.target, side_by_side=True)


def _ranks_of(linears: fx.Node) -> int:
    return sum(type_of(each.a).shape[0] for _, each in sites_of(linears) if each.a is not None)


def _views_of(result: fx.Node) -> list[fx.Node]:
    """The result, and after it each reshape or transpose that alone reads the one before."""
    chain = [result]
    while len(users := list(chain[-1].users)) == 1 and is_tensor(users[0]):
        if not has_trait(users[0], Trait.RESHAPE | Trait.PERMUTE) or outlives_no_grad(users[0]):
            break
        chain += users
    return chain


def _splits_heads(chain: Sequence[fx.Node]) -> bool:
    """Whether it makes `[rows, heads, length, features]` of `[rows, length, heads * features]`."""
    if len(chain) != 3 or not has_trait(chain[1], Trait.RESHAPE):
        return False
    result, split, moved = chain
    return (
        op_name(moved) == "transpose"
        and moved.args[1:] in ((1, 2), (2, 1))
        and type_of(split).shape[:-2] == type_of(result).shape[:-1]
    )


def _keeps_its_operands(reader: fx.Node) -> bool:
    if isinstance(reader.target, RotaryPair):
        return reader.target.from_linears is not None
    is_pointwise = isinstance(reader.target, GatedActivation | FrozenRmsNorm)
    return is_pointwise or has_trait(reader, Trait.ATTENTION)


def _mark_of(node: fx.Node) -> Any:
    return node.meta.get("recompute")
