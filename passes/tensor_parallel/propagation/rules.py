"""The rule table: to compute its part of an op's result, what does a rank need of the inputs?"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.indexing import spelt_out
from lorapass.passes.ir.operands import argument, listed_arguments
from lorapass.passes.ir.ops import ALONG_DIMS, CASTS, LAYOUT, PERMUTES, POINTWISE, RESHAPES, op_name
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of
from lorapass.passes.tensor_parallel.propagation.demands import Demand, Everything, Split
from lorapass.passes.tensor_parallel.propagation.indexing import through_index
from lorapass.passes.tensor_parallel.propagation.reshapes import through_reshape

_CONDITIONS = {"gt", "ge", "lt", "le", "eq", "ne", "and", "or", "invert", "logical_not", "isnan"}
ELEMENTWISE = POINTWISE | CASTS | _CONDITIONS | {"contiguous", "clone", "dropout"}
_PRODUCTS = {"matmul", "bmm", "baddbmm"}
# They have no effect but their result, so any rank may run them whole.
_REPEATABLE = ELEMENTWISE | LAYOUT | _PRODUCTS | ALONG_DIMS.keys() | {"attention", "einsum", "pad"}


@dataclass(frozen=True)
class Local:
    """How an op runs on each rank. It holds what was wanted of it, and maybe more.

    `respelling` replaces the op by a target and its arguments; `SHAPE` stands for the local shape.
    """

    held: Demand
    needs: dict[fx.Node, Demand]
    respelling: tuple[Any, tuple[Any, ...]] | None = None


SHAPE = object()


def local_form(node: fx.Node, wanted: Demand, ranks: int) -> Local | None:
    """None if nothing is known of this op."""
    name, sources = op_name(node), tensor_inputs(node)
    if name not in _REPEATABLE or not all(map(is_tensor, [node, *sources])):
        return None
    if type_of(node).mutated or _is_bit_cast(node):
        return None
    if name == "getitem":
        local = _index(node, wanted, ranks)
    else:
        rule = _RULES.get(name)
        local = rule(node, wanted) if rule is not None and isinstance(wanted, Split) else None
    if local is not None and local.needs.keys() == set(sources):
        return local
    all_of_it = Everything(wanted.differs_by_rank) if isinstance(wanted, Split) else wanted
    return Local(all_of_it, dict.fromkeys(sources, all_of_it))


def dims_worked_along(node: fx.Node) -> set[int] | None:
    """For a reduction or a normalisation: the dims of its input whose elements it combines."""
    name, ndim = op_name(node), type_of(tensor_inputs(node)[0]).ndim
    dims = argument(node, *ALONG_DIMS[name])
    if name.endswith("_norm"):
        return set(range(ndim - (len(dims) if isinstance(dims, Sequence) else 1), ndim))
    dims = dims if isinstance(dims, Sequence) else [dims]
    return {dim % ndim for dim in dims} if dims and all(type(d) is int for d in dims) else None


def _is_bit_cast(node: fx.Node) -> bool:
    return op_name(node) == "view" and type_of(node).dtype != type_of(node.args[0]).dtype


def _broadcast(node: fx.Node, wanted: Split, source: fx.Node) -> Demand:
    """What is needed of an operand whose dims line up with the result's from the right."""
    dim = wanted.dim - (type_of(node).ndim - type_of(source).ndim)
    return Everything() if dim < 0 or type_of(source).shape[dim] == 1 else wanted.on(dim)


def _elementwise(node: fx.Node, wanted: Split) -> Local | None:
    if op_name(node) in CASTS and len(tensor_inputs(node)) > 1:
        return None
    return Local(wanted, {s: _broadcast(node, wanted, s) for s in tensor_inputs(node)})


def _reshape(node: Any, wanted: Split) -> Local | None:
    x = tensor_inputs(node)[0]
    found = through_reshape(type_of(x).shape, type_of(node).shape, wanted)
    return found and Local(found[1], {x: found[0]}, ("reshape", (x, SHAPE)))


def _expand(node: Any, wanted: Split) -> Local:
    x = tensor_inputs(node)[0]
    return Local(wanted, {x: _broadcast(node, wanted, x)}, ("expand", (x, SHAPE)))


def permutation_of(node: fx.Node) -> list[int]:
    """For each dim of a transposed or permuted result, the dim of the input."""
    name, order = op_name(node), list(range(type_of(node).ndim))
    if name == "permute":
        order = [order[dim] for dim in listed_arguments(node)]
    elif name in ("transpose", "mT"):
        pair = (-2, -1) if name == "mT" else (argument(node, 1, "dim0"), argument(node, 2, "dim1"))
        order[pair[0]], order[pair[1]] = order[pair[1]], order[pair[0]]
    else:
        order.reverse()
    return order


def _permute(node: fx.Node, wanted: Split) -> Local:
    return Local(wanted, {tensor_inputs(node)[0]: wanted.on(permutation_of(node)[wanted.dim])})


def _index(node: Any, wanted: Demand, ranks: int) -> Local | None:
    x = node.args[0]
    entries = spelt_out(node.args[1], type_of(x).ndim)
    found = entries and through_index(type_of(x).shape, entries, wanted, ranks)
    return Local(wanted, {x: found[0]}, (operator.getitem, (x, found[1]))) if found else None


def _join(node: fx.Node, wanted: Split) -> Local | None:
    along, sources = argument(node, 1, "dim", node.kwargs.get("axis", 0)), tensor_inputs(node)
    along %= type_of(node).ndim
    stacks = op_name(node) == "stack"
    if along == wanted.dim or any(type_of(s).ndim + stacks != type_of(node).ndim for s in sources):
        return None
    dim = wanted.dim - (stacks and wanted.dim > along)
    return Local(wanted, dict.fromkeys(sources, wanted.on(dim)))


def _repeat_interleave(node: Any, wanted: Split) -> Local | None:
    x, times, dim = node.args[0], argument(node, 1, "repeats"), argument(node, 2, "dim")
    if type(times) is not int or dim is None:
        return None
    if dim % type_of(x).ndim != wanted.dim:
        return Local(wanted, {x: wanted})
    if wanted.period % times:
        return None
    repeated = wanted.mapped(wanted.dim, wanted.period // times, lambda index: [index // times])
    return Local(wanted, {x: repeated}, ("contiguous", (x,)))


def _along_other_dims(node: fx.Node, wanted: Split) -> Local | None:
    (x, *weights), dims = tensor_inputs(node), dims_worked_along(node)
    if dims is None:
        return None
    dim = wanted.dim
    if type_of(node).ndim < type_of(x).ndim:
        dim = [each for each in range(type_of(x).ndim) if each not in dims][dim]
    needs: dict[fx.Node, Demand] = {x: wanted.on(dim), **dict.fromkeys(weights, Everything())}
    return None if dim in dims else Local(wanted, needs)


def _batched_product(node: fx.Node, wanted: Split) -> Local | None:
    factors = node.args[1:] if op_name(node) == "baddbmm" else node.args
    if wanted.dim >= type_of(node).ndim - 2 or any(type_of(f).ndim < 2 for f in factors):
        return None
    return _elementwise(node, wanted)


def _einsum(node: Any, wanted: Split) -> Local | None:
    equation, *operands = node.args
    operands = operands[0] if isinstance(operands[0], Sequence) else operands
    terms, _, result = str(equation).replace(" ", "").partition("->")
    if "." in terms or not result or len(set(operands)) < len(operands):
        return None
    letter, needs = result[wanted.dim], {}
    for term, operand in zip(terms.split(","), operands, strict=True):
        if term.count(letter) > 1:
            return None
        has_it = letter in term and type_of(operand).shape[term.index(letter)] != 1
        needs[operand] = wanted.on(term.index(letter)) if has_it else Everything()
    return Local(wanted, needs)


def _attention(node: Any, wanted: Split) -> Local | None:
    inputs = [argument(node, i, name) for i, name in enumerate(("query", "key", "value"))]
    if wanted.dim > type_of(node).ndim - 3:
        return None
    needs = {source: _broadcast(node, wanted, source) for source in tensor_inputs(node)}
    for shared in inputs[1:]:
        need = needs[shared]
        if isinstance(need, Split):
            heads, own_heads = type_of(node).shape[wanted.dim], type_of(shared).shape[need.dim]
            if heads != own_heads:
                needs[shared] = _shared_heads(need.with_period(heads), heads // own_heads)
    return Local(wanted, needs)


def _shared_heads(queries: Split, group: int) -> Split:
    """Under grouped-query attention. Where a rank has only part of a group, heads are repeated."""
    repeated = queries.mapped(queries.dim, queries.period // group, lambda head: [head // group])
    indices = (
        tuple(dict.fromkeys(own)) if len({own.count(head) for head in own}) == 1 else own
        for own in repeated.indices
    )
    return Split(repeated.dim, repeated.period, tuple(indices))


_RULES: dict[str, Callable[[fx.Node, Split], Local | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(PERMUTES, _permute),
    **dict.fromkeys(("cat", "stack"), _join),
    **dict.fromkeys(ALONG_DIMS, _along_other_dims),
    **dict.fromkeys(_PRODUCTS, _batched_product),
    "expand": _expand,
    "repeat_interleave": _repeat_interleave,
    "einsum": _einsum,
    "attention": _attention,
}
