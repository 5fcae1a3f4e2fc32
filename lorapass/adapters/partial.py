"""Fit to a model an adapter that covers more or less than the default targets do.

PEFT's `all-linear` adapts routers, and in most models no experts. Stored adapters may also cover
linears that ours leaves out for PEFT's sake.
"""

import dataclasses
import re
from collections.abc import Iterable

from lorapass.adapters.keys import entries_of
from lorapass.adapters.stored import StoredAdapter
from lorapass.bind.bind import bind_adapter, initial_adapter
from lorapass.bind.weight_property import Slots
from lorapass.config.plan import ALL_LINEAR
from lorapass.decide.decisions import Decisions
from lorapass.decide.match_targets import matches
from lorapass.execution.compiled_model import CompiledModel
from lorapass.notices import notice
from lorapass.peft_format.files import KEEP_EXPERTS, adapted_modules


def with_left_out(decisions: Decisions, keys: Iterable[str]) -> Decisions:
    """The decisions under which the routers and other such linears among these keys are adapted."""
    stored, plan = adapted_modules(keys), decisions.plan
    sites = tuple(
        dataclasses.replace(site, rank=plan.rank_of(site.name))
        if (site.is_router or (site.peft_limit and plan.targets == ALL_LINEAR))
        and site.name in stored
        and site.parameter not in decisions.trained
        else site
        for site in decisions.sites
    )
    return dataclasses.replace(decisions, sites=sites)


def adapt_left_out(compiled: CompiledModel, decisions: Decisions) -> None:
    """Bring the model in line with what `with_left_out` gave."""
    pairs = zip(decisions.sites, compiled.decisions.sites, strict=True)
    added = [site for site, before in pairs if site.rank != before.rank]
    if not added:
        return
    for site in added:
        bind_adapter(compiled.model, decisions, site)
    compiled.decisions = decisions
    what = "routers" if added[0].is_router else "linears that all-linear leaves out"
    notice(f"the stored adapter covers {what}, such as {added[0].name}, so they get adapters too")


def with_experts(stored: StoredAdapter, decisions: Decisions) -> StoredAdapter:
    """The adapter, with the model's initial ones, which do nothing, if it adapts no expert."""
    stacks = [site for site in decisions.sites if site.site.experts]
    is_quantized = any(site.site.format.is_quantized for site in stacks)
    if is_quantized and KEEP_EXPERTS in stored.record.plan_settings:
        notice(
            f"{stored.folder} was trained on unquantized experts, but these are quantized, so its "
            "outputs differ a little: pass keep_experts=True for the same ones"
        )
    has_experts = any(matches(stored.plan.target_parameters, site.parameter) for site in stacks)
    stacks = [site for site in stacks if site.rank]
    if not stacks or has_experts:
        return stored
    notice(f"{stored.folder} adapts no expert, so the experts' adapters start anew")
    held = {}
    for site in stacks:
        slots = Slots.of(site.parameter)
        held[slots.a], held[slots.b] = initial_adapter(site, decisions.plan.seed, False)
    added = {e.key: e.as_stored(held[e.path]) for e in entries_of(decisions) if e.path in held}
    ours, theirs = decisions.plan, stored.plan
    names = {re.escape(site.name): site.name for site in stacks}
    plan = dataclasses.replace(
        theirs,
        target_parameters=[*theirs.target_parameters, *(site.parameter for site in stacks)],
        rank_pattern={key: ours.rank_of(n) for key, n in names.items()} | dict(theirs.rank_pattern),
        alpha_pattern={k: ours.alpha_of(n) for k, n in names.items()} | dict(theirs.alpha_pattern),
    )
    return dataclasses.replace(stored, plan=plan, tensors=added | stored.tensors)
