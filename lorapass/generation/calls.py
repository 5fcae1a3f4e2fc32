"""A call of the model from transformers' generation loop, sorted by what changes between calls."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

from lorapass.generation.unsupported import UnsupportedError

_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")


@dataclass
class ModelCall:
    """A call's keyword arguments. `inputs` have a value for each token: `[rows, ..., tokens]`."""

    inputs: dict[str, Tensor]
    mask: Tensor | None
    cache_name: str
    cache: Any
    settings: dict[str, Any]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Self:
        ids = kwargs.get("input_ids")
        cache_name = next((name for name in kwargs if isinstance(kwargs[name], Cache)), None)
        if cache_name is None:
            raise UnsupportedError("the model is called without a cache of transformers'")
        if args or not isinstance(ids, Tensor) or ids.ndim != 2:
            raise UnsupportedError("the model is not called with input_ids")
        inputs, settings, mask = {}, {}, kwargs.get("attention_mask")
        for name, value in kwargs.items():
            if value is None or name in (cache_name, "attention_mask"):
                continue
            if isinstance(value, bool | int | float | str):
                settings[name] = value
            elif _is_for_each_token(value, ids):
                inputs[name] = _with_rows_first(value, len(ids))
            else:
                raise UnsupportedError(f"the model is called with {name}")
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            raise UnsupportedError("its attention_mask is not [rows, tokens]")
        if asked := [name for name in _EXTRA_OUTPUTS if settings.get(name)]:
            raise UnsupportedError(f"{asked[0]} is asked for")
        return cls(inputs, mask, cache_name, kwargs[cache_name], settings)

    @property
    def shape(self) -> torch.Size:
        """Its rows and tokens."""
        return self.inputs["input_ids"].shape

    @property
    def kind(self) -> Hashable:
        """What calls have in common that one step can serve."""
        inputs = tuple((name, each.shape[1:-1], each.dtype) for name, each in self.inputs.items())
        return inputs, self.cache_name, tuple(self.settings.items())

    def of_rows(self, rows: Tensor, cache: Any) -> Self:
        """The same call for some `rows`, with another cache."""
        inputs = {name: each[rows] for name, each in self.inputs.items()}
        mask = None if self.mask is None else self.mask[rows]
        return type(self)(inputs, mask, self.cache_name, cache, self.settings)

    def arguments(self) -> dict[str, Any]:
        """Its keyword arguments, as the model takes them."""
        inputs = {name: each.movedim(0, -2) for name, each in self.inputs.items()}
        return {**inputs, **self.settings, "attention_mask": self.mask, self.cache_name: self.cache}


def _is_for_each_token(value: Any, ids: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.ndim < 2 or value.is_floating_point():
        return False
    return value.shape[-2] in (1, len(ids)) and value.shape[-1] == ids.shape[1]


def _with_rows_first(value: Tensor, rows: int) -> Tensor:
    """Multimodal models have several positions for each token, in a dim before the rows."""
    if value.ndim == 2 and len(value) == rows:
        return value
    return value.movedim(-2, 0).expand(rows, *value.shape[:-2], -1)
