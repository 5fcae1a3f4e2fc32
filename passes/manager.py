"""The standard list of passes, and the loop that runs any list."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from lorapass.errors import LorapassError, PassError
from lorapass.passes.analysis.snapshots import TRACE
from lorapass.passes.analysis.token_dims import mark_token_dims
from lorapass.passes.attention.lift_attention import LiftAttention
from lorapass.passes.canonicalize.absorb_adapters import AbsorbAdapters
from lorapass.passes.canonicalize.expand_dora import ExpandDora
from lorapass.passes.canonicalize.inline_checkpoints import InlineCheckpoints
from lorapass.passes.canonicalize.lift_bitsandbytes import LiftBitsandbytes
from lorapass.passes.canonicalize.lift_experts import LiftExperts
from lorapass.passes.canonicalize.lift_linears import LiftLinears
from lorapass.passes.canonicalize.lift_recurrences import LiftRecurrences
from lorapass.passes.canonicalize.simplify import Simplify
from lorapass.passes.fuse.fuse_formulas import FuseFormulas
from lorapass.passes.fuse.fuse_loss import FuseLoss
from lorapass.passes.fuse.fuse_pointwise import FusePointwise
from lorapass.passes.fuse.fuse_residuals import FuseResiduals
from lorapass.passes.fuse.fuse_routing import FuseRouting
from lorapass.passes.fuse.fuse_siblings import FuseSiblings
from lorapass.passes.fuse.fuse_slices import FuseSlices
from lorapass.passes.fuse.pair_rotaries import PairRotaries
from lorapass.passes.ir.program import Pass, Program
from lorapass.passes.ir.target import TRITON, Target
from lorapass.passes.lower.detect_causal_masks import DetectCausalMasks
from lorapass.passes.lower.lower_attention import LowerAttention
from lorapass.passes.lower.lower_dropout import LowerDropout
from lorapass.passes.lower.lower_linears import LowerLinears
from lorapass.passes.lower.mirror_on_host import MirrorOnHost
from lorapass.passes.lower.rejoin_results import RejoinResults
from lorapass.passes.lower.share_rows import ShareRows
from lorapass.passes.padding.share_prefixes import SharePrefixes
from lorapass.passes.padding.skip_dead_tokens import SkipDeadTokens
from lorapass.passes.pipeline_parallel.cut_stages import CutStages
from lorapass.passes.pipeline_parallel.verify_stages import verify_stages
from lorapass.passes.precision.narrow_interiors import NarrowInteriors
from lorapass.passes.precision.scale_gradients import ScaleGradients
from lorapass.passes.precision.widen_activations import WidenActivations
from lorapass.passes.recompute import Recompute
from lorapass.passes.selection import UserPass
from lorapass.passes.tensor_parallel.bucket_gradients import BucketGradients
from lorapass.passes.tensor_parallel.fuse_collectives import FuseCollectives
from lorapass.passes.tensor_parallel.shard_regions import ShardRegions
from lorapass.passes.tensor_parallel.spell_slices import SpellSlices
from lorapass.passes.tensor_parallel.split_sequence import SplitSequence
from lorapass.passes.verifier import Verifier

# What `passes=` takes: a function from the standard list to the list to run.
PassSelector = Callable[[list[Pass]], Iterable[Pass]]
# Is called with the name of a pass, and the program that it has left.
Observer = Callable[[str, Program], None]

# How the report of an unforeseen exception in a standard pass begins.
OUR_FAULT = "a fault in lorapass's pass"

# After these, each linear and each recurrence is one op however the model spelt it.
CANONICAL: tuple[Pass, ...] = (
    InlineCheckpoints(),
    Simplify(),
    LiftRecurrences(),
    LiftLinears(),
    LiftExperts(),
)
# The names of the passes whose work depends on `program.variant`.
READ_THE_VARIANT = (CutStages.name, Recompute.name, ScaleGradients.name)


@dataclass(frozen=True)
class Options:
    """What the standard list depends on: the target, and some of a plan's settings.

    A graph `is_foreign` if its adapters and quantized layers are another library's.
    """

    target: Target
    is_sharded: bool = False
    splits_tokens: bool = False
    mc2: str = "auto"
    stages: int = 1
    recomputes_everything: bool = False
    dora: bool = False
    is_foreign: bool = False


def standard_passes(options: Options) -> list[Pass]:
    """Every pass that these options need, in the order in which they run."""

    def when(is_needed: bool, *passes: Pass) -> tuple[Pass, ...]:
        return passes if is_needed else ()

    is_triton = options.target.kernel == TRITON
    return [
        *CANONICAL,
        LiftAttention(),
        FuseRouting(),
        *when(options.dora, ExpandDora()),
        *when(options.is_foreign, LiftBitsandbytes()),
        LowerLinears(),
        *when(options.is_foreign, AbsorbAdapters()),
        *when(options.is_sharded, BucketGradients(), SpellSlices(), ShardRegions()),
        FuseSiblings(),
        FuseLoss(),
        *when(options.is_sharded and options.splits_tokens, SplitSequence()),
        *when(options.is_sharded, FuseCollectives(options.mc2)),
        WidenActivations(),
        FusePointwise(),
        LowerAttention(),
        LowerDropout(),
        FuseFormulas(),
        FuseSlices(),
        NarrowInteriors(),
        SkipDeadTokens(),
        SharePrefixes(),
        DetectCausalMasks(),
        MirrorOnHost(),
        RejoinResults(),
        *when(is_triton, PairRotaries(), ShareRows()),
        *when(options.stages > 1, CutStages(options.stages)),
        Recompute(everything=options.recomputes_everything),
        *when(options.target.compute_dtype == torch.float16, ScaleGradients()),
        *when(is_triton, FuseResiduals()),
    ]


def run_passes(
    program: Program,
    passes: Sequence[Pass],
    observe: Observer | None = None,
    part: slice = slice(None),
) -> None:
    """Rewrite `program` in place with `passes[part]`, and verify it after each.

    Once it is cut into stages, a pass runs on each stage. A failure in a `UserPass`, or in any
    pass after one, is a `PassError` that names it.
    """
    if not part.start:  # Otherwise the earlier passes have left the marks.
        mark_token_dims(program)
    labels, checker = labels_of(passes), _Checker(program)
    for position in range(len(passes))[part]:
        label = labels[position]
        try:
            for each in program.stages or [program]:
                passes[position].apply(each)
            checker.check(after=label)
        except Exception as error:
            own = [labels[at] for at in range(position + 1) if isinstance(passes[at], UserPass)]
            if own:
                raise PassError(_blame(error, label, own)) from error
            if isinstance(error, LorapassError):
                raise
            # The model is right without its passes, so this need not end a run.
            raise RuntimeError(f"{OUR_FAULT} {label!r}: {error!r}") from error
        if observe is not None:
            observe(label, program)


def labels_of(passes: Sequence[Pass]) -> list[str]:
    """The names by which reports and errors know the passes. A second `"x"` is `"x#2"`."""
    counts, labels = Counter([TRACE]), []
    for name in (each.name for each in passes):
        counts[name] += 1
        labels.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return labels


class _Checker:
    """Runs the verifiers and marks the token dims of new nodes, unless nothing has changed."""

    def __init__(self, program: Program) -> None:
        self._program, self._verifiers = program, {id(program): Verifier(program)}
        self._checked = self._state()

    def check(self, after: str) -> None:
        if self._state() == self._checked:
            return
        for part in self._program.stages or [self._program]:
            if id(part) not in self._verifiers:
                self._verifiers[id(part)] = Verifier(part)
            self._verifiers[id(part)].check(after)
            mark_token_dims(part)
        verify_stages(self._program, after)
        self._checked = self._state()

    def _state(self) -> list[tuple[object, ...]]:
        """Quick to compare, since what a pass has left alone is still the same object."""
        return [
            (node, node.target, node.args, node.kwargs, node.meta.get("value"))
            for part in self._program.stages or [self._program]
            for node in part.graph.nodes
        ]


def _blame(error: Exception, label: str, own: Sequence[str]) -> str:
    """The message for a failure at the pass `label`, once the user's `own` passes have begun."""
    cause = str(error) if isinstance(error, PassError) else f"{type(error).__name__}: {error}"
    if label == own[-1]:
        return f"your pass {label!r} failed: {cause}"
    names = " and ".join(map(repr, own))
    return f"the pass {label!r} failed on the graph that your pass {names} had left: {cause}"
