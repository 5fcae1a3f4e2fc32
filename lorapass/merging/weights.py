"""The value of each parameter of a merged model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lorapass.adapter_keys import MAGNITUDE, PREFIX, A, B
from lorapass.compiler.decisions import Decisions, SiteDecision


def merged_parameters(
    decisions: Decisions, adapter: Mapping[str, Tensor], base: Callable[[str], Tensor]
) -> Iterator[tuple[list[str], Tensor]]:
    """Each value, with the paths that share it. `base` gives a path's frozen values, decoded.

    An adapter or a trained copy unties a parameter from those that have none.
    """
    adapted = {site.parameter: site for site in decisions.sites if site.rank}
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
        yield (
            paths,
            _with_adapter(values, adapted[paths[0]], adapter) if paths[0] in adapted else values,
        )


def _with_adapter(base: Tensor, decision: SiteDecision, adapter: Mapping[str, Tensor]) -> Tensor:
    key, site = PREFIX + decision.name, decision.site
    a, b = (adapter[key + half].to(base.device, torch.float32) for half in (A, B))
    weight = torch.addmm((base.T if site.transposed else base).float(), b, a, alpha=site.scale)
    if (magnitude := adapter.get(key + MAGNITUDE)) is not None:
        weight *= (magnitude.to(weight) / weight.norm(dim=1))[:, None]
    return weight.T if site.transposed else weight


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
