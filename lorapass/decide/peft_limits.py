"""The linears on which PEFT would not apply an adapter.

PEFT adds its branch where a layer is called, and so misses any other use of the weight.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator

from torch import nn

from lorapass.config.plan import ALL_LINEAR, Plan
from lorapass.decide.decisions import SiteDecision
from lorapass.decide.find_linears import ROUTER, Linear, is_linear_by_class
from lorapass.decide.match_targets import matches
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program, Skip
from lorapass.peft_format.lora_config import REFUSED_MODULES
from lorapass.utils.wrapped_models import is_pretrained, is_within, pretrained_parts

_READ_BY_THE_MODEL = "the model reads its weight itself, where PEFT applies no adapter"
_HELD_TWICE = "the model has this layer under two names, and PEFT adapts it under one"


@contextlib.contextmanager
def counting_calls(weightless: nn.Module) -> Iterator[Counter[int]]:
    """Count, by the id of each weight, how often the last call of the model calls its layers."""
    calls = Counter[int]()
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(weightless.register_forward_pre_hook(lambda *_: calls.clear()))
        for module in filter(is_linear_by_class, weightless.modules()):
            weight = [id(module._parameters.get("weight"))]
            hook = module.register_forward_pre_hook(lambda *_, weight=weight: calls.update(weight))
            hooks.enter_context(hook)
        yield calls


def peft_limits(
    weightless: nn.Module, linears: list[Linear], program: Program | None, calls: Counter[int]
) -> dict[str, str]:
    """Why PEFT would miss a linear, by its name. `program` and `calls` are of one dry run."""
    reads = {
        name: sum(op_name(user) != "embedding" for user in node.users)
        for node, name in (program.names if program else {}).items()
    }
    refused = [
        (part, name)
        for part in pretrained_parts(weightless)
        for name in REFUSED_MODULES.get(weightless.get_submodule(part).config.model_type, ())  # type: ignore[arg-type,union-attr]
    ]
    holders = Counter(
        id(child) for module in weightless.modules() for child in module._modules.values()
    )
    fallback_reasons = {}
    for linear in linears:
        path, _, attribute = linear.parameter.rpartition(".")
        module, parent = (
            weightless.get_submodule(path),
            weightless.get_submodule(path.rpartition(".")[0]),
        )
        is_own_router = linear.reason_to_keep == ROUTER and not is_linear_by_class(module)
        if linear.experts or (is_own_router and not linear.transposed):
            continue  # These go into `target_parameters`.
        if attribute != "weight" or not is_linear_by_class(module):
            fallback_reasons[linear.name] = "PEFT does not take it for a linear layer"
        elif any(is_within(path, part) and matches([name], path) for part, name in refused):
            fallback_reasons[linear.name] = "PEFT refuses an adapter there"
        elif (
            isinstance(parent, nn.MultiheadAttention)
            or (linear.usage is not None and linear.usage.has_other_use)
            or reads.get(linear.shared_as, 0)
            > calls[id(weightless.get_parameter(linear.parameter))]
        ):
            fallback_reasons[linear.name] = _READ_BY_THE_MODEL
        elif holders[id(module)] > 1:
            fallback_reasons[linear.name] = _HELD_TWICE
    return fallback_reasons


def without_unapplied(
    weightless: nn.Module, plan: Plan, sites: tuple[SiteDecision, ...]
) -> tuple[tuple[SiteDecision, ...], list[Skip]]:
    """The sites with no adapter where PEFT would miss it, under `all-linear` on transformers."""
    left = {
        site.name: f"{site.peft_limit}, so all-linear leaves it out"
        for site in sites
        if site.rank
        and site.peft_limit not in (None, _HELD_TWICE)
        and not matches(plan.target_parameters, site.parameter)
    }
    has_others = any(site.rank and site.name not in left for site in sites)
    if (
        plan.targets != ALL_LINEAR
        or not has_others
        or not any(map(is_pretrained, weightless.modules()))
    ):
        return sites, []
    sites = tuple(dataclasses.replace(s, rank=0) if s.name in left else s for s in sites)
    return sites, [Skip(name, "adapt", reason) for name, reason in left.items()]


def is_bare(model: nn.Module, site: SiteDecision) -> bool:
    """Whether PEFT reaches it as a parameter, and not as a module."""
    module = model.get_submodule(site.parameter.rpartition(".")[0])
    is_own_router = site.is_router and not is_linear_by_class(module) and not site.site.transposed
    return bool(site.site.experts) or is_own_router
