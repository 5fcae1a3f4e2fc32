"""The value of each parameter of a merged model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lorapass.adapters.keys import PREFIX, adapted_weight, entries_of
from lorapass.decide.decisions import Decisions
from lorapass.decide.merge_marks import mark
from lorapass.errors import ModelError
from lorapass.utils.wrapped_models import joined


class MergedWeights:
    """The parameters of a merged model, computed one at a time.

    `base` gives a path's frozen values, decoded. `groups` has the paths that share each value: an
    adapter or a trained copy unties a parameter from those that have none.
    """

    def __init__(
        self, decisions: Decisions, adapter: Mapping[str, Tensor], base: Callable[[str], Tensor]
    ) -> None:
        self._parameters, self._adapter, self._base = decisions.parameters, adapter, base
        self._adapted = {site.parameter: site for site in decisions.sites if site.rank}
        self._quantized = {s.parameter for s in decisions.sites if s.site.format.is_quantized}
        self._entries = {entry.path: entry for entry in entries_of(decisions)}
        groups: dict[tuple[bool, str], list[str]] = {}
        for path, parameter in decisions.parameters.items():
            is_own = path in self._adapted or path in decisions.trained
            groups.setdefault((is_own, path if is_own else parameter.shared_as), []).append(path)
        self.groups = list(groups.values())
        self._stored = {
            parameter.shared_as: adapter[PREFIX + path]
            for path, parameter in decisions.parameters.items()
            if PREFIX + path in adapter
        }

    def values(self, path: str) -> Tensor:
        stored, site = self._stored.get(self._parameters[path].shared_as), self._adapted.get(path)
        values = self._base(path) if stored is None or path in self._quantized else stored
        return adapted_weight(values, site, self._entries, self._adapter) if site else values

    def is_changed(self, path: str) -> bool:
        is_stored = self._parameters[path].shared_as in self._stored
        return is_stored or path in self._adapted or path in self._quantized

    def unties(self, model: Any, part: str) -> bool:
        """Whether weights that the transformers model at `part` ties come apart."""
        group_of = {path: number for number, paths in enumerate(self.groups) for path in paths}
        return any(
            group_of.get(joined(part, one)) != group_of.get(joined(part, other))
            for one, other in model.all_tied_weights_keys.items()
        )


def checked_cast(
    name: str, values: Tensor, dtype: torch.dtype, may_be_mask: bool = False
) -> Tensor:
    """Cast, and refuse NaN and overflow. Only a mask may hold infinity, or the lowest number."""
    if not values.is_floating_point():
        return values
    if values.isnan().any() if may_be_mask else not values.isfinite().all():
        raise ModelError(f"{name} holds NaN or infinity, so nothing was merged")
    cast = values.to(dtype)
    floor = torch.finfo(values.dtype).min
    if cast is not values and (cast.isinf() & values.isfinite() & (values != floor)).any():
        largest = float(values.abs().max())
        raise ModelError(f"{name} reaches {largest:.3g}, which overflows {dtype}: merge in fp32")
    return cast


def describe_merged(config: Any, dtype: torch.dtype, is_untied: bool, quants: set[str]) -> None:
    """Bring a transformers config in line with the merged weights, dequantized from `quants`."""
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            part.dtype = dtype
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
        each.dtype = dtype
        mark(each, quants)
        if is_untied:
            each.tie_word_embeddings = False
