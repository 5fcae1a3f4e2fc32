"""Merge from checkpoint to checkpoint, one tensor at a time."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorapass.compiler.bind import quantized
from lorapass.compiler.decisions import Decisions
from lorapass.errors import ModelError
from lorapass.loading import Checkpoint, has_tokenizer, tokenizer_of
from lorapass.merging.shards import new_folder, write_shards
from lorapass.merging.weights import describe_merged, merged_parameters
from lorapass.notices import notice
from lorapass.plan import Plan
from lorapass.runtime.packed import Packed
from lorapass.runtime.weights import decoded_base
from lorapass.stored_adapter import StoredAdapter


def merge_checkpoint(
    name_or_folder: str | os.PathLike[str],
    adapter: str | os.PathLike[str],
    out: str | os.PathLike[str],
    plan: Plan,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> None:
    """Write a checkpoint that transformers loads. `out` must be new or empty.

    `plan` says how the base was quantized in training; with `quant="none"` the adapter goes into
    the original weights.
    """
    with new_folder(Path(out)) as folder:
        stored = StoredAdapter.read(Path(adapter))
        checkpoint = Checkpoint(name_or_folder, device)
        decisions = checkpoint.prepare_for(stored, plan)
        model, groups = checkpoint.model, list[list[str]]()

        def tensors() -> Any:
            base = functools.partial(_base, checkpoint, decisions)
            for paths, values in merged_parameters(decisions, stored.tensors, base):
                groups.append(paths)
                yield paths[0], (values.to(dtype) if values.is_floating_point() else values).cpu()
            buffers = model.state_dict().keys() & dict(model.named_buffers()).keys()
            yield from ((path, model.get_buffer(path).clone()) for path in sorted(buffers))

        write_shards(folder, tensors())
        describe_merged(model, groups, dtype)
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        if model.can_generate():
            # Its own `save_pretrained` refuses settings that many published checkpoints have.
            model.generation_config.to_json_file(folder / "generation_config.json")
        try:
            tokenizer_of(checkpoint.pretrained, Path(adapter)).save_pretrained(folder)
        except ModelError as error:
            if has_tokenizer(Path(adapter)):
                raise
            notice(f"the merged checkpoint has no tokenizer: {error}")


def _base(checkpoint: Checkpoint, decisions: Decisions, path: str) -> Tensor:
    values = checkpoint.read(path)
    site = next((site.site for site in decisions.sites if site.parameter == path), None)
    if site is None or not site.format.is_quantized:
        assert isinstance(values, Tensor)
        return values
    decoded = decoded_base(
        site, values.stored if isinstance(values, Packed) else quantized(site, values)
    )
    return decoded.mT if site.transposed else decoded
