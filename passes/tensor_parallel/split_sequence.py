"""The sequence-parallel pass: between regions, each rank keeps only its share of the tokens."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.analysis.token_dims import has_leading_tokens, is_tokenwise
from lorapass.passes.graph_builder import entered
from lorapass.passes.ir.dims import dims_worked_along, spelt_out
from lorapass.passes.ir.edit import after, call
from lorapass.passes.ir.operands import operands, sites_of
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of
from lorapass.passes.tensor_parallel.dropout import dropout_shape, with_factors
from lorapass.runtime.core.sharding import TpGroup
from lorapass.runtime.core.tensor_type import Shape, TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.collectives import GatherTokens, SplitTokens, token_shard_shape
from lorapass.runtime.ops.sharded.linear import ShardedLinears


@dataclass(frozen=True)
class SplitSequence:
    """Divides the tokens among the ranks between two tensor-parallel regions.

    A row-parallel linear's all-reduce becomes a reduce-scatter. The ops that work token by token
    then run on a shard, and the all-gather moves to the next column-parallel linears.
    """

    name = "split-sequence"

    def apply(self, program: Program) -> None:
        rows: list[Any] = [node for node in program.nodes if _is_row(node)]
        if not rows:
            return
        rewrite = _Rewrite(program, rows[0].target.tp_group)
        streams = {value.shape for row in rows for value in row.meta["value"]}
        node: Any
        for node in program.nodes:
            if _is_row(node) and not rewrite.can_split(node.meta["value"][0]):
                name = program.name_of(sites_of(node)[0][1].weight)
                cost = "its tokens are not split, which takes more memory"
                program.skip(
                    name, self, f"{cost}: its result is changed in place, or shaped by data"
                )
            elif _is_row(node):
                rewrite.scatter(node)
            elif has_trait(node, Trait.EMBEDDING) and type_of(node).shape in streams:
                rewrite.split_from_the_start(node)
            rewrite.follow(node)


def _is_row(node: fx.Node) -> bool:
    return isinstance(node.target, ShardedLinears) and node.target.is_row


def _shard_type(tensor_type: TensorType, leading: Shape | None = None) -> TensorType:
    """The type of a rank's tokens, after broadcasting to the `leading` sizes."""
    leading = tensor_type.shape[:-1] if leading is None else leading
    return tensor_type.but(shape=(*token_shard_shape(leading), tensor_type.shape[-1]))


def _splittable_operands(node: fx.Node) -> set[fx.Node]:
    """The operands of which `node` could take a token shard, and give one."""
    sources = tensor_inputs(node)
    if not all(map(is_tensor, [node, *sources])) or not has_leading_tokens(type_of(node)):
        return set()
    if not _is_spelt_without_tokens(node):
        return set()
    return {
        source
        for source in sources
        if has_leading_tokens(type_of(source))
        and is_tokenwise(node, source)
        and (has_trait(node, Trait.RESHAPE) or type_of(source).ndim == type_of(node).ndim)
    }


def _is_spelt_without_tokens(node: Any) -> bool:
    """Whether its arguments also fit a shard, which has other sizes. A reshape is spelt anew."""
    if has_trait(node, Trait.INDEX):
        entries = spelt_out(operands(node).index, type_of(node).ndim) or [None]
        return all(entry in (slice(None), slice(0, None)) for entry in entries)
    if has_trait(node, Trait.ALONG_DIMS):
        return dims_worked_along(node) == {type_of(node).ndim - 1}
    if has_trait(node, Trait.CAST):
        return len(tensor_inputs(node)) == 1
    return has_trait(node, Trait.RESHAPE | Trait.ELEMENTWISE | Trait.TOKENWISE)


class _Rewrite:
    """Moves a graph's nodes onto token shards, from the first to the last."""

    def __init__(self, program: Program, tp_group: TpGroup) -> None:
        self._sizes, self._tp_group = Sizes(program), tp_group
        # Found first, while all types are whole.
        self._splittable = {node: _splittable_operands(node) for node in program.nodes}
        # The whole type of each node that now gives a token shard.
        self._split: dict[fx.Node, TensorType] = {}
        self._gathered: dict[fx.Node, fx.Node] = {}

    def can_split(self, tensor_type: TensorType) -> bool:
        return (
            tensor_type.ndim > 1
            and not tensor_type.mutated
            and self._sizes.can_build(tensor_type.shape)
        )

    def scatter(self, row: Any) -> None:
        """Let a row-parallel linear give a token shard."""
        row.target = dataclasses.replace(row.target, splits_tokens=True)
        row.meta["value"] = (_shard_type(row.meta["value"][0]),)
        for result in row.users:
            self._mark(result)

    def split_from_the_start(self, embedding: fx.Node) -> None:
        """Give an embedding's readers a shard of it, so that the first norm runs on one too."""
        if self.can_split(type_of(embedding)):
            shard = self._shard_of(embedding, type_of(embedding).shape[:-1], after(embedding))
            embedding.replace_all_uses_with(shard, lambda user: user is not shard)
            self._split[shard], self._gathered[shard] = type_of(embedding), embedding

    def follow(self, node: Any) -> None:
        """Let a node that reads token shards work on them, or else gather them for it."""
        shards = [source for source in node.all_input_nodes if source in self._split]
        if not shards:
            return
        if isinstance(node.target, ShardedLinears) and shards == [operands(node).x]:
            node.target = dataclasses.replace(node.target, splits_tokens=True)
            operands(node).leading = self._sizes.build(self._split[shards[0]].shape[:-1])
        elif self._can_run_on(node, shards):
            self._run_on_shards(node)
        else:
            for shard in shards:
                node.replace_input_with(shard, self._whole_of(shard))

    def _can_run_on(self, node: fx.Node, shards: list[fx.Node]) -> bool:
        # An embedding's shard is a new node, which stands for the embedding.
        originals = (each if each in self._splittable else self._gathered[each] for each in shards)
        return self._splittable[node].issuperset(originals) and self.can_split(type_of(node))

    def _run_on_shards(self, node: Any) -> None:
        leading, mask_shape = type_of(node).shape[:-1], dropout_shape(node)
        if has_trait(node, Trait.RESHAPE):
            shape = (*[1] * (len(leading) - 1), -1, self._sizes.build(type_of(node).shape[-1]))
            node.op, node.target = "call_method", "reshape"
            node.args, node.kwargs = (tensor_inputs(node)[0], shape), {}
        for source in tensor_inputs(node):
            if source in self._split:
                continue
            if any(size != 1 for size in type_of(source).shape[:-1]):
                node.replace_input_with(source, self._shard_of(source, leading, node))
            else:
                node.replace_input_with(source, entered(node, self._tp_group, [source])[0])
        if mask_shape is not None:
            with_factors(node, self._sizes, mask_shape, lambda m: self._shard_of(m, leading, node))
        self._mark(node)

    def _mark(self, node: fx.Node) -> None:
        self._split[node] = type_of(node)
        node.meta["value"] = _shard_type(type_of(node))

    def _shard_of(self, whole: fx.Node, leading: Shape, before: fx.Node) -> fx.Node:
        arguments = (whole, self._sizes.build(leading))
        shard_type = _shard_type(type_of(whole), leading)
        return call(before, SplitTokens(self._tp_group), arguments, shard_type)

    def _whole_of(self, shard: fx.Node) -> fx.Node:
        if shard not in self._gathered:
            tensor_type = self._split[shard]
            arguments = (shard, self._sizes.build(tensor_type.shape[:-1]))
            self._gathered[shard] = call(
                after(shard), GatherTokens(self._tp_group), arguments, tensor_type
            )
        return self._gathered[shard]
