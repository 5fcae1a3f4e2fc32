"""Sharding rules, by trait: what a rank needs of an op's operands for its part of the result."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir.dims import dims_worked_along, permutation_of, spelt_out
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of
from lorapass.passes.tensor_parallel.propagation.demands import Demand, Everything, Split
from lorapass.passes.tensor_parallel.propagation.indexing import through_index
from lorapass.passes.tensor_parallel.propagation.reshapes import through_reshape
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.recurrent.recurrence import Recurrence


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
    """How an op gives each rank what is `wanted` of it. None if nothing is known of this op."""
    sources = tensor_inputs(node)
    if not has_trait(node, _REPEATABLE) or not all(map(is_tensor, [node, *sources])):
        return None
    if type_of(node).mutated or _is_bit_cast(node):
        return None
    local = None
    if has_trait(node, Trait.INDEX):
        local = _index(node, wanted, ranks)
    elif isinstance(wanted, Split):
        rules = (rule for traits, rule in _RULES.items() if has_trait(node, traits))
        local = next((rule(node, wanted) for rule in rules), None)
    if local is not None and local.needs.keys() == set(sources):
        return local
    all_of_it = Everything(wanted.differs_by_rank) if isinstance(wanted, Split) else wanted
    return Local(all_of_it, dict.fromkeys(sources, all_of_it))


def _is_bit_cast(node: fx.Node) -> bool:
    return has_trait(node, Trait.RESHAPE) and type_of(node).dtype != type_of(operands(node).x).dtype


def _broadcast(node: fx.Node, wanted: Split, source: fx.Node) -> Demand:
    """What is needed of an operand whose dims line up with the result's from the right."""
    dim = wanted.dim - (type_of(node).ndim - type_of(source).ndim)
    return Everything() if dim < 0 or type_of(source).shape[dim] == 1 else wanted.on(dim)


def _elementwise(node: fx.Node, wanted: Split) -> Local | None:
    if has_trait(node, Trait.CAST) and len(tensor_inputs(node)) > 1:
        return None
    return Local(wanted, {s: _broadcast(node, wanted, s) for s in tensor_inputs(node)})


def _tokenwise(node: fx.Node, wanted: Split) -> Local | None:
    return None if wanted.dim == type_of(node).ndim - 1 else _elementwise(node, wanted)


def _reshape(node: Any, wanted: Split) -> Local | None:
    x = tensor_inputs(node)[0]
    found = through_reshape(type_of(x).shape, type_of(node).shape, wanted)
    return found and Local(found[1], {x: found[0]}, ("reshape", (x, SHAPE)))


def _expand(node: Any, wanted: Split) -> Local:
    x = tensor_inputs(node)[0]
    return Local(wanted, {x: _broadcast(node, wanted, x)}, ("expand", (x, SHAPE)))


def _permute(node: fx.Node, wanted: Split) -> Local | None:
    if (order := permutation_of(node)) is None:
        return None
    return Local(wanted, {tensor_inputs(node)[0]: wanted.on(order[wanted.dim])})


def _index(node: Any, wanted: Demand, ranks: int) -> Local | None:
    x = operands(node).x
    entries = spelt_out(operands(node).index, type_of(x).ndim)
    found = entries and through_index(type_of(x).shape, entries, wanted, ranks)
    return Local(wanted, {x: found[0]}, (operator.getitem, (x, found[1]))) if found else None


def _join(node: fx.Node, wanted: Split) -> Local | None:
    along, sources = operands(node).dim, tensor_inputs(node)
    along %= type_of(node).ndim
    stacks = op_name(node) == "stack"
    if any(type_of(s).ndim + stacks != type_of(node).ndim for s in sources):
        return None
    if along == wanted.dim:
        return None if stacks else _along_the_join(node, wanted)
    dim = wanted.dim - (stacks and wanted.dim > along)
    return Local(wanted, dict.fromkeys(sources, wanted.on(dim)))


def _along_the_join(node: fx.Node, wanted: Split) -> Local | None:
    """Each rank joins its own part of each, as of the q, k and v that share one convolution."""
    parts, dim = operands(node).parts, wanted.dim
    sizes = [type_of(part).shape[dim] for part in parts]
    if len(set(parts)) < len(parts) or not all(isinstance(size, int) for size in sizes):
        return None
    wanted = wanted.with_period(sum(sizes)).sorted()
    needs: dict[fx.Node, Demand] = {}
    for part, size, end in zip(parts, sizes, itertools.accumulate(sizes), strict=True):
        start = end - size
        indices = tuple(tuple(i - start for i in own if start <= i < end) for own in wanted.indices)
        if not all(indices):
            return None
        needs[part] = Split(dim, size, indices)
    return Local(wanted, needs)


def _repeat_interleave(node: Any, wanted: Split) -> Local | None:
    x, times, dim = operands(node).x, operands(node).repeats, operands(node).dim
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
    factors = operands(node).x, operands(node).other
    if wanted.dim >= type_of(node).ndim - 2 or any(type_of(f).ndim < 2 for f in factors):
        return None
    return _elementwise(node, wanted)


def _einsum(node: Any, wanted: Split) -> Local | None:
    equation, factors = operands(node).equation, operands(node).factors
    factors = factors[0] if isinstance(factors[0], Sequence) else factors
    terms, _, result = str(equation).replace(" ", "").partition("->")
    if "." in terms or not result or len(set(factors)) < len(factors):
        return None
    letter, needs = result[wanted.dim], {}
    for term, operand in zip(terms.split(","), factors, strict=True):
        if term.count(letter) > 1:
            return None
        has_it = letter in term and type_of(operand).shape[term.index(letter)] != 1
        needs[operand] = wanted.on(term.index(letter)) if has_it else Everything()
    return Local(wanted, needs)


def _attention(node: Any, wanted: Split) -> Local | None:
    if wanted.dim > type_of(node).ndim - 3:
        return None
    needs = {source: _broadcast(node, wanted, source) for source in tensor_inputs(node)}
    for shared in (operands(node).key, operands(node).value):
        need = needs[shared]
        if isinstance(need, Split):
            heads, own_heads = type_of(node).shape[wanted.dim], type_of(shared).shape[need.dim]
            if heads != own_heads:
                needs[shared] = _shared_heads(need.with_period(heads), heads // own_heads)
    return Local(wanted, needs)


def _recurrence(node: Any, wanted: Split) -> Local | None:
    """By heads or channels. Those of one group share a query and a key."""
    if wanted.dim != 2 or not isinstance(node.target, Recurrence):  # Only those name their heads.
        return None
    op, heads = node.target, type_of(node).shape[wanted.dim]
    wanted = wanted.with_period(heads)
    needs: dict[fx.Node, Demand] = {}
    for name in op.signature:
        if not is_tensor(source := getattr(operands(node), name)):
            continue
        need: Demand = Everything()
        if (dim := op.head_dims().get(name)) is not None:
            group = heads // type_of(source).shape[dim]
            need = _shared_heads(wanted.on(dim), group)
        if needs.setdefault(source, need) != need:
            return None
    return Local(wanted, needs)


def _shared_heads(queries: Split, group: int) -> Split:
    """The key heads of these query heads. Where a rank has part of a group, they are repeated."""
    repeated = queries.mapped(queries.dim, queries.period // group, lambda head: [head // group])
    indices = (
        tuple(dict.fromkeys(own)) if len({own.count(head) for head in own}) == 1 else own
        for own in repeated.indices
    )
    return Split(repeated.dim, repeated.period, tuple(indices))


_RULES: dict[Trait, Callable[[fx.Node, Split], Local | None]] = {
    Trait.ELEMENTWISE: _elementwise,
    Trait.TOKENWISE: _tokenwise,
    Trait.RESHAPE: _reshape,
    Trait.PERMUTE: _permute,
    Trait.JOIN: _join,
    Trait.EXPAND: _expand,
    Trait.REPEAT: _repeat_interleave,
    Trait.ALONG_DIMS: _along_other_dims,
    Trait.BATCHED: _batched_product,
    Trait.EINSUM: _einsum,
    Trait.ATTENTION: _attention,
    Trait.RECURRENT: _recurrence,
}
# They have no effect but their result, so any rank may run them whole.
_REPEATABLE = functools.reduce(operator.or_, _RULES, Trait.MOVES_DATA | Trait.PAD)
