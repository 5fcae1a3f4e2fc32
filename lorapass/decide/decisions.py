"""What becomes of a model under a plan, as plain data. `inspect` prints it and `bind` obeys it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lorapass.capture.labels import Labelling
from lorapass.config.plan import Plan
from lorapass.distributed.coordinate import MeshCoordinate
from lorapass.passes.ir.program import Skip
from lorapass.passes.manager import PassSelector
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.quant.format import WeightFormat

# Below this many weights in its linears, a model's steps are mostly other work.
LEAST_WEIGHTS = 2**24


class Parameter(NamedTuple):
    """A parameter of the plain model. `shared_as` is its first path, which differs under a tie."""

    shared_as: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class SiteDecision:
    """One linear. `shared_as` is its weight's first path. A `rank` of 0 means no adapter.

    `is_declared_transposed` is what a stack's module says of its layout, which PEFT goes by.
    `peft_limit` says why PEFT would not apply an adapter here.
    """

    name: str
    parameter: str
    shared_as: str
    site: Site
    rank: int
    is_declared_transposed: bool = False
    is_router: bool = False
    peft_limit: str | None = None

    @property
    def adapter_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of `A` and `B`, as the model holds them."""
        leading, format = self.site.leading, self.site.whole_format
        return (*leading, self.rank, format.cols), (*leading, format.rows, self.rank)

    @property
    def changes_layer(self) -> bool:
        return self.rank > 0 or self.site.format.is_quantized or self.site.sharding is not None


@dataclass(frozen=True)
class Pipeline:
    """The stages: each one's share of the `costs`, and as `holders` those that use each matrix.

    A matrix goes by its first path, and frozen vectors are everywhere. Stage `s` runs on the
    pipeline's rank `s % pp`.
    """

    costs: tuple[float, ...] = (1.0,)
    holders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Decisions:
    """All that is decided for a model, for the rank at `coordinate`.

    `example` is an input that the model accepts, if one is known. `tables` are the embeddings that
    are packed or divided by vocabulary. `parameters` has every path of the plain model, and
    `trained` those that are trained whole.
    """

    plan: Plan
    coordinate: MeshCoordinate
    sites: tuple[SiteDecision, ...]
    tables: tuple[SiteDecision, ...]
    pipeline: Pipeline
    skipped: tuple[Skip, ...]
    example: Mapping[str, Any] | None
    labelling: Labelling | None
    parameters: Mapping[str, Parameter]
    trained: tuple[str, ...]
    # The user's function from the standard passes to those that run.
    passes: PassSelector | None = None

    @property
    def own_stages(self) -> range:
        return range(self.coordinate.pp, len(self.pipeline.costs), self.plan.pp)

    @property
    def drops_for_experts(self) -> bool:
        return self.plan.dropout > 0 and any(site.rank and site.site.experts for site in self.sites)

    @property
    def packed(self) -> dict[str, WeightFormat]:
        """By path, the formats of the weights that keep one which only files have."""
        formats = {each.parameter: each.site.whole_format for each in (*self.tables, *self.sites)}
        return {path: format for path, format in formats.items() if not format.can_encode}

    def holds(self, parameter: str) -> bool:
        """Whether this rank keeps the parameter of that first path."""
        stages = self.pipeline.holders.get(parameter)
        return stages is None or any(stage in self.own_stages for stage in stages)

    def stage_of(self, site: SiteDecision) -> int:
        """The stage that runs a site. For a head tied to the embedding, the last that has it."""
        return self.pipeline.holders.get(site.shared_as, (0,))[-1]

    def runs(self, site: SiteDecision) -> bool:
        """Whether this rank has the site's adapter."""
        return self.stage_of(site) in self.own_stages

    @property
    def holders_by_name(self) -> dict[str, tuple[int, ...]]:
        """The pipeline's `holders`, also under the names of sites, which programs go by."""
        holders = self.pipeline.holders
        sites = (site for site in (*self.tables, *self.sites) if site.shared_as in holders)
        return {**holders, **{site.name: holders[site.shared_as] for site in sites}}


def measures_int8(plan: Plan, sites: Sequence[SiteDecision]) -> bool:
    """Whether a trial decides if gradients pass through frozen weights in int8."""
    weights = sum(math.prod(each.site.shape) for each in sites)
    return plan.int8_backward == plan.precision == "auto" and weights >= LEAST_WEIGHTS
