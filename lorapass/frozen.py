"""The frozen parameters of a transformed model, whole, whichever ranks hold their parts."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorapass.compiler.bind import owner_of
from lorapass.compiler.forward import CompiledModel
from lorapass.compiler.layers import stored_weight
from lorapass.errors import ModelError
from lorapass.json_object import read_object
from lorapass.notices import notice
from lorapass.runtime.sites import Site
from lorapass.runtime.weights import decoded_base


def whole_frozen(compiled: CompiledModel, path: str) -> Tensor:
    """Decoded, and without any adapter. A collective call."""
    decisions, stages = compiled.decisions, compiled.mesh.pp
    parameter = decisions.parameters[path]
    holders = decisions.pipeline.holders.get(parameter.shared_as)
    values = stored_weight(*owner_of(compiled.model, path))
    if holders is not None and holders[0] not in decisions.own_stages:
        values = torch.zeros(parameter.shape, device=compiled.device)
    elif site := _site_at(compiled, path):
        values = decoded_base(site, values)
        values = values.mT if site.transposed else values
    return values if holders is None or stages is None else stages.all_reduce(values.float())


def replace_frozen(compiled: CompiledModel, path: str, values: Tensor) -> None:
    """Give an unquantized parameter new values, as far as this rank holds it."""
    if not compiled.decisions.holds(compiled.decisions.parameters[path].shared_as):
        return
    if (site := _site_at(compiled, path)) and site.sharding is not None:
        values = site.sharding.take(values, site.sharded_dim)
    held = stored_weight(*owner_of(compiled.model, path))
    if not torch.equal(held, values.to(held)):
        notice(f"the adapter has values of its own for the frozen {path}, which now replace it")
        held.copy_(values)


def resized_paths(compiled: CompiledModel) -> list[str]:
    """Those of a frozen embedding and head, if their vocabulary is not the checkpoint's."""
    model: Any = compiled.model
    stored_size = _stored_vocabulary(str(getattr(model, "name_or_path", "")))
    if stored_size is None or stored_size == model.config.get_text_config().vocab_size:
        return []
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = compiled.decisions.parameters.keys() - set(compiled.decisions.trained)
    return sorted(path for path in paths if owner_of(model, path)[0] in ends)


def _stored_vocabulary(name: str) -> int | None:
    """From the checkpoint's config, where that is on this machine."""
    if not name:
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        local = Path(name, "config.json")
        found = local if local.is_file() else try_to_load_from_cache(name, "config.json")
        config = read_object(Path(str(found)), ModelError)
        return int(config.get("text_config", config)["vocab_size"])
    except (ModelError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _site_at(compiled: CompiledModel, path: str) -> Site | None:
    decided = (*compiled.decisions.sites, *compiled.decisions.tables)
    return next((each.site for each in decided if each.parameter == path), None)
