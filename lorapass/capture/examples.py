"""Inputs for a model that nobody has called yet, guessed from its signature and its weights."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

ROWS, TOKENS = 3, 7
_IDS = ("input_ids", "decoder_input_ids")
LABELS = ("labels", "label", "targets", "target", "y")


def guess_examples(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Keyword arguments to try, the most complete first."""
    try:
        parameters = inspect.signature(model.forward).parameters
    except (TypeError, ValueError):
        return
    named = {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    if not named:
        return
    main = getattr(model, "main_input_name", None)
    main = main if main in named else next(iter(named))
    for value in [_ids()] if main in _IDS else _main_inputs(model):
        example = {main: value, **_other_inputs(named, main, value)}
        labels = next((name for name in LABELS if name in named and name != main), None)
        if labels is not None:
            yield {**example, labels: _ids()}
            yield {**example, labels: _ids()[:, 0].contiguous()}
        yield example


def _ids() -> Tensor:
    return torch.ones(ROWS, TOKENS, dtype=torch.int64)


def _main_inputs(model: nn.Module) -> Iterator[Tensor]:
    if any(isinstance(module, nn.Embedding) for module in model.modules()):
        yield _ids()
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    widths = dict.fromkeys(size for matrix in matrices[:3] for size in matrix.shape[::-1])
    for width in widths:
        yield torch.zeros(ROWS, TOKENS, width, dtype=matrices[0].dtype)
        yield torch.zeros(ROWS, width, dtype=matrices[0].dtype)


def _other_inputs(named: Mapping[str, inspect.Parameter], main: str, value: Tensor) -> dict:
    others: dict[str, Any] = {}
    for name, parameter in named.items():
        required = parameter.default is parameter.empty
        if name == main or name in LABELS:
            continue
        if name in ("attention_mask", *_IDS) or (required and "mask" in name):
            others[name] = _ids()
        elif name == "use_cache":
            others[name] = False
        elif required:
            others[name] = value.clone()
    return others
