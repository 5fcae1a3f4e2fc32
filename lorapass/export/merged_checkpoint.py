"""Merge from checkpoint to checkpoint, one tensor at a time, under the checkpoint's own keys."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorapass.adapters.keys import PREFIX
from lorapass.adapters.stored import HEAD_SETTINGS, StoredAdapter
from lorapass.api.load import PretrainedSource
from lorapass.config.plan import Plan
from lorapass.decide.checkpoint_names import Naming
from lorapass.export.merged_source import MergedSource
from lorapass.export.new_folder import new_folder
from lorapass.export.safetensors_shards import write_shards
from lorapass.export.side_files import write_image_settings, write_side_files
from lorapass.merging.merged_weights import checked_cast, describe_merged
from lorapass.runtime.core.tensor_type import HALF_DTYPES


def merge_checkpoint(
    name_or_folder: str | os.PathLike[str],
    adapter: str | os.PathLike[str],
    out: str | os.PathLike[str],
    plan: Plan,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
    allow_other_base: bool = False,
    image_settings: str | None = None,
) -> None:
    """Write a checkpoint that transformers loads. `out` must be new or empty.

    `plan` says how the base was quantized in training; with `quant="none"` the adapter goes into
    the original weights. Its processor gets the `image_settings`.
    """
    with new_folder(Path(out)) as folder:
        stored = StoredAdapter.read(Path(adapter), allow_other_base)
        checkpoint = PretrainedSource(name_or_folder, device)
        merge = _Merge(checkpoint, stored, plan, dtype)
        write_shards(folder, merge.tensors())
        write_side_files(folder, checkpoint, merge.config(), Path(adapter))
        write_image_settings(folder, checkpoint.pretrained, image_settings)


class _Merge:
    """The tensors and the config of a base with an adapter added."""

    def __init__(
        self, checkpoint: PretrainedSource, stored: StoredAdapter, plan: Plan, dtype: torch.dtype
    ) -> None:
        self._source = source = MergedSource(checkpoint, stored, plan, any_task=True)
        self._decisions = decisions = source.decisions
        self._checkpoint, self._model, self._dtype = checkpoint, source.model, dtype
        self._naming = Naming.of(self._model, "")
        holds = checkpoint.weights.holds
        lacking = [paths for paths in source.weights.groups if not any(map(holds, paths))]
        # The config has one switch for all ties, so without it each path needs its own tensor.
        needed = decisions.parameters if source.is_untied else (paths[0] for paths in lacking)
        self._new_paths = [path for path in needed if not holds(path)]
        self._new_paths += [
            path
            for path, _ in self._model.named_buffers()
            if PREFIX + path in source.stored.tensors and not holds(path)
        ]
        declared = checkpoint.pretrained.config.architectures or ()
        has_own_head = not self._model.can_generate() and self._model.base_model is not self._model
        is_declared = self._naming.model_class.__name__ in declared
        self._is_new_class = not is_declared and (has_own_head or bool(lacking))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor under the checkpoint's key. A new class leaves the old one's head out."""
        weights = self._checkpoint.weights
        changed = set(filter(self._source.weights.is_changed, self._decisions.parameters))
        for key, values in weights.restored(self._source.values, changed):
            yield key, self._cast(key, values)
        for path in self._new_paths:
            yield (
                self._naming.in_file(path),
                checked_cast(path, self._source.values(path), self._dtype).clone(),
            )
        for key in () if self._is_new_class else weights.unused_keys:
            yield key, self._cast(key, weights.files.read(key))

    def config(self) -> Any:
        """The base's config, with the class, head, vocabulary and dtype of the result."""
        config, own = copy.deepcopy(self._checkpoint.pretrained.config), self._model.config
        if self._is_new_class or not config.architectures:
            config.architectures = [self._naming.model_class.__name__]
        if not self._model.can_generate():
            config.update(
                {n: getattr(own, n) for n in (*HEAD_SETTINGS, "label2id") if hasattr(own, n)}
            )
        if size := getattr(own.get_text_config(), "vocab_size", None):
            config.get_text_config().vocab_size = size
        packed = self._checkpoint.weights.packed_formats
        quants = {
            site.site.format.quant
            for site in self._decisions.sites
            if site.rank and (site.shared_as in packed or not self._source.is_original)
        }
        describe_merged(config, self._dtype, self._source.is_untied, quants - {"none"})
        return config

    def _cast(self, key: str, values: Tensor) -> Tensor:
        """The values in the output's dtype. What a 16-bit checkpoint keeps in fp32 stays so."""
        stored = self._checkpoint.weights.files.describe(key).dtype
        is_kept = stored == torch.float32 and self._model.config.dtype in HALF_DTYPES
        return checked_cast(key, values, stored if is_kept else self._dtype, may_be_mask=True)
