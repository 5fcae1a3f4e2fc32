"""The passes in their order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lorapass.passes.adapters import AbsorbAdapters
from lorapass.passes.attention import DetectCausalMasks
from lorapass.passes.bitsandbytes import LiftBitsandbytes
from lorapass.passes.checkpoints import InlineCheckpoints
from lorapass.passes.dora import ExpandDora
from lorapass.passes.experts import LiftExperts
from lorapass.passes.host import MirrorOnHost
from lorapass.passes.ir import Pass, Program
from lorapass.passes.lift import LiftLinears
from lorapass.passes.loss import FuseLoss
from lorapass.passes.lower import LowerLinears
from lorapass.passes.narrow import NarrowInteriors
from lorapass.passes.native_attention import LowerAttention
from lorapass.passes.padding.skipping import SkipDeadTokens
from lorapass.passes.parallel.buckets import BucketGradients
from lorapass.passes.parallel.indexing import SpellSlices
from lorapass.passes.parallel.mc2 import FuseCollectives
from lorapass.passes.parallel.sequence import SplitSequence
from lorapass.passes.parallel.tensor import ShardRegions
from lorapass.passes.pointwise import FusePointwise
from lorapass.passes.recompute import Recompute
from lorapass.passes.results import RejoinResults
from lorapass.passes.routing import FuseRouting
from lorapass.passes.siblings import FuseSiblings
from lorapass.passes.simplify import Simplify
from lorapass.passes.verify import Verifier
from lorapass.passes.widen import WidenActivations

# After these, each linear is one op however the model spelt it.
CANONICAL: tuple[Pass, ...] = (InlineCheckpoints(), Simplify(), LiftLinears(), LiftExperts())


@dataclass(frozen=True)
class Options:
    """`recompute` is False for the model's own checkpoints only, and None for not yet.

    A graph `is_foreign` if its adapters and quantized layers are another library's.
    """

    arithmetic: torch.dtype
    autocast: bool
    recompute: bool | None
    is_sharded: bool
    splits_tokens: bool
    mc2: str
    dora: bool
    is_foreign: bool


def standard_passes(options: Options) -> list[Pass]:
    arithmetic, autocast = options.arithmetic, options.autocast

    def if_sharded(*passes: Pass, wanted: bool = True) -> tuple[Pass, ...]:
        return passes if options.is_sharded and wanted else ()

    return [
        *CANONICAL,
        FuseRouting(),
        *([ExpandDora()] if options.dora else []),
        *([LiftBitsandbytes()] if options.is_foreign else []),
        LowerLinears(arithmetic),
        *([AbsorbAdapters()] if options.is_foreign else []),
        *if_sharded(BucketGradients(), SpellSlices(), ShardRegions()),
        FuseSiblings(),
        FuseLoss(),
        *if_sharded(SplitSequence(), wanted=options.splits_tokens),
        *if_sharded(FuseCollectives(options.mc2)),
        WidenActivations(autocast),
        FusePointwise(),
        LowerAttention(arithmetic),
        NarrowInteriors(arithmetic, autocast),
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
    verifier = Verifier(program)
    for step in passes:
        step.apply(program)
        verifier.check(after=step.name)
        if after_each is not None:
            after_each(step.name, program)
