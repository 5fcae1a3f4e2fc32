"""Saving through the transformers models inside a transformed one, as a SentenceTransformer does.

Their own `save_pretrained` would write our codes under names that no loader knows.
"""

import functools
import os
from pathlib import Path
from typing import Any

from torch import nn

from lorapass.adapters.saving import save_part
from lorapass.decide.decisions import SiteDecision
from lorapass.errors import AdapterError
from lorapass.execution.compiled_model import compiled_of
from lorapass.utils.wrapped_models import is_pretrained, is_within, pretrained_parts


def saves_its_parts(model: nn.Module) -> bool:
    """Whether it has a `save` that writes a folder of its own, with a place for each part."""
    has_both = hasattr(model, "save") and hasattr(model, "save_pretrained")
    return has_both and pretrained_parts(model) not in ([], [""])


def inner_attributes(model: nn.Module) -> dict[str, Any]:
    """The saving methods of the model and of the transformers models in it, by path."""
    attributes: dict[str, Any] = {
        f"{path}.save_pretrained": functools.partial(_save_inner, model, path)
        for path, module in model.named_modules()
        if path and is_pretrained(module)
    }
    if saves_its_parts(model):
        attributes["save"] = functools.partial(_save_wrapper, model)
    return attributes


def _save_wrapper(model: Any, /, *args: Any, **options: Any) -> Any:
    """A wrapper's `save`: transformers models save adapters, and other parts merged weights."""
    if not _bound_outside(model):
        return type(model).save(model, *args, **options)
    from lorapass.merging.model import merge

    merged: Any = merge(model)
    for path in pretrained_parts(model):
        inner = vars(merged.get_submodule(path))
        inner["save_pretrained"] = functools.partial(_save_own_part, model, path)
    return merged.save(*args, **options)


def _save_inner(model: nn.Module, path: str, /, *args: Any, **options: Any) -> None:
    """An inner model's `save_pretrained`, refused if the wrapper has transformed linears too."""
    if outside := _bound_outside(model):
        raise _refusal(path, outside[0])
    _save_own_part(model, path, *args, **options)


def _save_own_part(
    model: nn.Module, path: str, save_directory: str | os.PathLike[str], **options: Any
) -> None:
    compiled = compiled_of(model)
    inside = [s for s in compiled.decisions.sites if s.changes_layer and is_within(s.name, path)]
    if not inside:
        compiled.original(path, "save_pretrained")(save_directory, **options)
    elif any(site.rank for site in inside):
        save_part(compiled, path, Path(save_directory))
    else:
        raise _refusal(path, inside[0])


def _bound_outside(model: nn.Module) -> list[SiteDecision]:
    parts = pretrained_parts(model)
    bound = (site for site in compiled_of(model).decisions.sites if site.changes_layer)
    return [site for site in bound if not any(is_within(site.name, part) for part in parts)]


def _refusal(path: str, site: SiteDecision) -> AdapterError:
    return AdapterError(
        f"{path}.save_pretrained cannot keep the transformed {site.name}: use "
        "lorapass.save_adapter on the whole model, or save lorapass.merge(model)"
    )
