"""Example inputs of a model: the user's, or guesses from its signature and its weights.

An example is a dict of keyword arguments. An argument that has no name is under its position.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.errors import DataError
from lorapass.runtime.torch_internals import tree_map_only

# As users give it: keyword arguments, a tuple of positional ones, or the only argument.
Example = Mapping[str, Any] | tuple[Any, ...] | Tensor

ROWS, TOKENS = 3, 7
_IMAGE_SIZES = (32, 28, 224)
_FRAMES, _MOST_SAMPLES = 32, 2**16
_IDS = ("input_ids", "decoder_input_ids")
LABELS = ("labels", "label", "targets", "target", "y")


def named_example(model: nn.Module, example: Example) -> dict[str, Any]:
    """A copy of the user's example on the CPU, with positional arguments under their names."""
    if isinstance(example, Mapping):
        return copy_on("cpu", example)
    if not isinstance(example, tuple | list | Tensor):
        raise DataError(
            "an example is a dict of keyword arguments or a tuple of arguments, not a "
            f"{type(example).__name__}"
        )
    args = (example,) if isinstance(example, Tensor) else example
    parameters = list(inspect.signature(model.forward).parameters.values())[: len(args)]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(names) < len(args):
        names = [str(position) for position in range(len(args))]
    return named_example(model, dict(zip(names, args, strict=True)))


def copy_on(device: torch.device | str, example: Mapping[str, Any]) -> dict[str, Any]:
    """A copy on that device, so that neither a model's writes nor gradients reach the original."""

    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, copied, dict(example))


def split_example(example: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Its positional arguments, and its keyword arguments."""
    args = tuple(value for name, value in example.items() if name.isdecimal())
    return args, {name: value for name, value in example.items() if not name.isdecimal()}


def call_on(function: Callable[..., Any], example: Mapping[str, Any]) -> Any:
    """Call a model, or its `forward`, on an example."""
    args, kwargs = split_example(example)
    return function(*args, **kwargs)


def is_exported(model: nn.Module) -> bool:
    """Whether a part of it comes from torch.export, and so takes only some shapes."""
    return any(vars(module).get("recorded_inputs") for module in model.modules())


def guess_examples(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Keyword arguments to try, the most complete first."""
    if recorded := vars(model).get("recorded_inputs"):
        yield from recorded.examples()
        return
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
        others = _other_inputs(named, main, value)
        # The first tensor tells rows and tokens, so a text goes before an image or a sound.
        example = {main: value, **others} if _is_by_token(value) else {**others, main: value}
        labels = next((name for name in LABELS if name in named and name != main), None)
        if labels is not None:
            yield {**example, labels: _ids()}
            yield {**example, labels: _ids()[:, 0].contiguous()}
        yield example


def _ids() -> Tensor:
    return torch.ones(ROWS, TOKENS, dtype=torch.int64)


def _is_by_token(value: Tensor) -> bool:
    return value.shape[:2] == (ROWS, TOKENS)


def _main_inputs(model: nn.Module) -> Iterator[Tensor]:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    if tables:
        yield _ids()
    yield from _signals(model, tables)
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    widths = dict.fromkeys(size for matrix in matrices[:3] for size in matrix.shape[::-1])
    for width in widths:
        yield torch.zeros(ROWS, TOKENS, width, dtype=matrices[0].dtype)
        yield torch.zeros(ROWS, width, dtype=matrices[0].dtype)


def _signals(model: nn.Module, tables: list[nn.Embedding]) -> Iterator[Tensor]:
    """Images or sounds for the model's first convolution."""
    convolutions = [each for each in model.modules() if isinstance(each, nn.Conv1d | nn.Conv2d)]
    if not convolutions:
        return
    first = convolutions[0]
    dtype, channels = next(first.parameters()).dtype, first.in_channels
    if isinstance(first, nn.Conv2d):
        configs = (getattr(module, "config", None) for module in model.modules())
        stated = next(filter(None, (getattr(each, "image_size", None) for each in configs)), None)
        for size in dict.fromkeys(map(_as_pair, filter(None, (stated, *_IMAGE_SIZES)))):
            yield torch.zeros(ROWS, channels, *size, dtype=dtype)
        return
    # Any length that survives the strides will do, unless it must fill a table of positions.
    stride = math.prod(each.stride[0] for each in convolutions)
    for frames in (_FRAMES, *(table.num_embeddings for table in tables[:1])):
        if frames * stride <= _MOST_SAMPLES:
            yield torch.zeros(ROWS, channels, frames * stride, dtype=dtype).squeeze(1)


def _as_pair(size: Any) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, list | tuple) else (size, size)


def _other_inputs(named: Mapping[str, inspect.Parameter], main: str, value: Tensor) -> dict:
    others: dict[str, Any] = {}
    for name, parameter in named.items():
        required = parameter.default is parameter.empty
        if name == main or name in LABELS:
            continue
        masks_tokens = name == "attention_mask" and (_is_by_token(value) or "input_ids" in named)
        if name in _IDS or masks_tokens or (required and "mask" in name):
            others[name] = _ids()
        elif name == "use_cache":
            others[name] = False
        elif required:
            others[name] = value.clone()
    return others
