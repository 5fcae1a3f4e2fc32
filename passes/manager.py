"""The passes in their order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lorapass.passes.analysis.token_dims import mark_token_dims
from lorapass.passes.canonicalize.absorb_adapters import AbsorbAdapters
from lorapass.passes.canonicalize.expand_dora import ExpandDora
from lorapass.passes.canonicalize.inline_checkpoints import InlineCheckpoints
from lorapass.passes.canonicalize.lift_bitsandbytes import LiftBitsandbytes
from lorapass.passes.canonicalize.lift_experts import LiftExperts
from lorapass.passes.canonicalize.lift_linears import LiftLinears
from lorapass.passes.canonicalize.simplify import Simplify
from lorapass.passes.fuse.fuse_loss import FuseLoss
from lorapass.passes.fuse.fuse_pointwise import FusePointwise
from lorapass.passes.fuse.fuse_routing import FuseRouting
from lorapass.passes.fuse.fuse_siblings import FuseSiblings
from lorapass.passes.ir.program import Pass, Program
from lorapass.passes.lower.detect_causal_masks import DetectCausalMasks
from lorapass.passes.lower.lower_attention import LowerAttention
from lorapass.passes.lower.lower_linears import LowerLinears
from lorapass.passes.lower.mirror_on_host import MirrorOnHost
from lorapass.passes.lower.rejoin_results import RejoinResults
from lorapass.passes.padding.skip_dead_tokens import SkipDeadTokens
from lorapass.passes.precision.narrow_interiors import NarrowInteriors
from lorapass.passes.precision.widen_activations import WidenActivations
from lorapass.passes.recompute import Recompute
from lorapass.passes.tensor_parallel.bucket_gradients import BucketGradients
from lorapass.passes.tensor_parallel.fuse_collectives import FuseCollectives
from lorapass.passes.tensor_parallel.shard_regions import ShardRegions
from lorapass.passes.tensor_parallel.spell_slices import SpellSlices
from lorapass.passes.tensor_parallel.split_sequence import SplitSequence
from lorapass.passes.verifier import Verifier

# After these, each linear is one op however the model spelt it.
CANONICAL: tuple[Pass, ...] = (InlineCheckpoints(), Simplify(), LiftLinears(), LiftExperts())


@dataclass(frozen=True)
class Options:
    """`recompute` is False for the model's own checkpoints only, and None for not yet.

    A graph `is_foreign` if its adapters and quantized layers are another library's.
    """

    compute_dtype: torch.dtype
    autocast: bool
    recompute: bool | None
    is_sharded: bool
    splits_tokens: bool
    mc2: str
    dora: bool
    is_foreign: bool


def standard_passes(options: Options) -> list[Pass]:
    compute_dtype, autocast = options.compute_dtype, options.autocast

    def if_sharded(*passes: Pass, wanted: bool = True) -> tuple[Pass, ...]:
        return passes if options.is_sharded and wanted else ()

    return [
        *CANONICAL,
        FuseRouting(),
        *([ExpandDora()] if options.dora else []),
        *([LiftBitsandbytes()] if options.is_foreign else []),
        LowerLinears(compute_dtype),
        *([AbsorbAdapters()] if options.is_foreign else []),
        *if_sharded(BucketGradients(), SpellSlices(), ShardRegions()),
        FuseSiblings(),
        FuseLoss(),
        *if_sharded(SplitSequence(), wanted=options.splits_tokens),
        *if_sharded(FuseCollectives(options.mc2)),
        WidenActivations(autocast),
        FusePointwise(),
        LowerAttention(compute_dtype),
        NarrowInteriors(compute_dtype, autocast),
        SkipDeadTokens(),
        DetectCausalMasks(),
        MirrorOnHost(),
        RejoinResults(),
        *([] if options.recompute is None else [Recompute(everything=options.recompute)]),
    ]


def run_passes(
    program: Program,
    passes: Sequence[Pass],
    after_each: Callable[[str, Program], None] | None = None,
) -> None:
    """Rewrite `program` in place, verifying it after each pass."""
    mark_token_dims(program)
    verifier = Verifier(program)
    for step in passes:
        step.apply(program)
        mark_token_dims(program)
        verifier.check(after=step.name)
        if after_each is not None:
            after_each(step.name, program)
