"""The value of each parameter of a merged model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lorapass.adapter_keys import PREFIX, Entry, entries_of
from lorapass.compiler.decisions import Decisions, SiteDecision
from lorapass.compiler.layers import Slots
from lorapass.runtime.weights import add_adapter


def merged_parameters(
    decisions: Decisions, adapter: Mapping[str, Tensor], base: Callable[[str], Tensor]
) -> Iterator[tuple[list[str], Tensor]]:
    """Each value, with the paths that share it. `base` gives a path's frozen values, decoded.

    An adapter or a trained copy unties a parameter from those that have none.
    """
    adapted = {site.parameter: site for site in decisions.sites if site.rank}
    entries = {entry.path: entry for entry in entries_of(decisions)}
    groups: dict[tuple[bool, str], list[str]] = {}
    for path, parameter in decisions.parameters.items():
        is_own = path in adapted or path in decisions.trained
        groups.setdefault((is_own, path if is_own else parameter.shared_as), []).append(path)
    stored_as = {
        parameter.shared_as: adapter[PREFIX + path]
        for path, parameter in decisions.parameters.items()
        if PREFIX + path in adapter
    }
    for paths in groups.values():
        stored = stored_as.get(decisions.parameters[paths[0]].shared_as)
        values = base(paths[0]) if stored is None else stored
        site = adapted.get(paths[0])
        yield paths, _with_adapter(values, site, entries, adapter) if site else values


def _with_adapter(
    base: Tensor,
    decision: SiteDecision,
    entries: Mapping[str, Entry],
    adapter: Mapping[str, Tensor],
) -> Tensor:
    def held(path: str) -> Tensor:
        return entries[path].as_held(adapter[entries[path].key]).to(base.device, torch.float32)

    slots, site = Slots.of(decision.parameter), decision.site
    weight = base.mT if site.transposed else base
    weight = add_adapter(weight, held(slots.a), held(slots.b), site.scale)
    if slots.magnitude in entries:
        weight *= (held(slots.magnitude) / weight.norm(dim=1))[:, None]
    return weight.mT if site.transposed else weight


def describe_merged(model: Any, groups: list[list[str]], dtype: torch.dtype) -> None:
    """Bring a transformers model's config in line with its merged weights."""
    if not hasattr(model, "config"):
        return
    group_of = {path: number for number, paths in enumerate(groups) for path in paths}
    ties = getattr(model, "all_tied_weights_keys", {})
    is_untied = any(group_of.get(one) != group_of.get(other) for one, other in ties.items())
    if is_untied:
        ties.clear()
    for config in (model.config, getattr(model.config, "get_text_config", lambda: model.config)()):
        vars(config).pop("quantization_config", None)
        config.dtype = dtype
        if is_untied:
            config.tie_word_embeddings = False
