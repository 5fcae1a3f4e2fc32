"""The passes in their order."""

from collections.abc import Callable, Sequence

import torch

from lorapass.passes.attention import DetectCausalMasks
from lorapass.passes.checkpoints import InlineCheckpoints
from lorapass.passes.ir import Pass, Program
from lorapass.passes.lift import LiftLinears
from lorapass.passes.loss import FuseLoss
from lorapass.passes.lower import LowerLinears
from lorapass.passes.narrow import NarrowInteriors
from lorapass.passes.native_attention import LowerAttention
from lorapass.passes.pointwise import FusePointwise
from lorapass.passes.recompute import Recompute
from lorapass.passes.siblings import FuseSiblings
from lorapass.passes.simplify import Simplify
from lorapass.passes.verify import Verifier
from lorapass.passes.widen import WidenActivations

# After these, each linear is one op however the model spelt it.
CANONICAL: tuple[Pass, ...] = (InlineCheckpoints(), Simplify(), LiftLinears())


def standard_passes(arithmetic: torch.dtype, recompute: bool, autocast: bool) -> list[Pass]:
    return [
        *CANONICAL,
        LowerLinears(arithmetic),
        FuseSiblings(),
        FuseLoss(),
        WidenActivations(autocast),
        FusePointwise(),
        LowerAttention(arithmetic),
        NarrowInteriors(arithmetic, autocast),
        DetectCausalMasks(),
        Recompute(everything=recompute),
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
