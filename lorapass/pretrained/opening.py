"""A pretrained model, opened by name or folder. Each part is fetched when it is asked for."""

import copy
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from lorapass.errors import ModelError
from lorapass.pretrained.config import read_config, read_generation_config, read_gguf
from lorapass.pretrained.declared import whole_around
from lorapass.pretrained.quantized.methods import method_of, quantization_of, weight_files
from lorapass.pretrained.repository import Repository, find_repository
from lorapass.pretrained.skeleton import build_skeleton, set_parameter_dtypes
from lorapass.pretrained.tensors.checkpoint_weights import Weights
from lorapass.pretrained.tensors.safetensors_files import INDEX_FILE, SINGLE_FILE
from lorapass.pretrained.tensors.unexpected_keys import stray_keys
from lorapass.pretrained.tensors.weight_files import WeightFiles
from lorapass.runtime.quant.format import WeightFormat
from lorapass.utils.text import one_line


class Pretrained:
    """A model's repository and config, which give its tokenizer, skeleton and weights."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.name = repository.name
        self.config = read_config(repository)
        self.gguf = read_gguf(repository)

    def tokenizer(self, folder: Path | None = None) -> Any:
        """The model's tokenizer, or the one in `folder`."""
        revision = None if folder else self.repository.revision
        source = folder or (self.name if revision else self.repository.folder)
        holder = str(folder) if folder else f"model {self.name!r}"
        try:
            if self.gguf and folder is None:
                from lorapass.pretrained.gguf.tokenizer import gguf_tokenizer

                return gguf_tokenizer(self.gguf)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, revision=revision, config=self.config, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise ModelError(
                f"{holder} has no tokenizer that can be loaded: {one_line(error)}"
            ) from error
        # With no files, transformers makes up a tokenizer that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ModelError(f"{holder} has no tokenizer files, such as tokenizer.json")
        return tokenizer

    def skeleton(self, model_class: Any = None, **settings: Any) -> nn.Module:
        """A new model in eval mode, with its parameters on the meta device and real buffers.

        `model_class` is another class for this config, and `settings` change the config for it.
        """
        config = copy.deepcopy(self.config)
        config.update(settings)
        model = build_skeleton(config, model_class)
        model.config._commit_hash = self.repository.revision  # An adapter records it.
        if model.can_generate():
            model.generation_config = read_generation_config(self.repository)
        return model

    def has_weights(self) -> bool:
        """Whether the model is a GGUF file or has safetensors files. Downloads nothing."""
        return bool(self.gguf) or any(map(self.repository.holds, (SINGLE_FILE, INDEX_FILE)))

    @property
    def is_packed(self) -> bool:
        """Whether it has quantized weights that stay as they are, whatever a plan says."""
        method = method_of(self.config)
        return self.gguf.is_quantized if self.gguf else bool(method and method.keeps_packed)

    def packed_formats(self, model: Any) -> dict[str, WeightFormat]:
        """The formats of a skeleton's weights that arrive packed, for a plan that loads nothing.

        Unless the weights are local, they follow from the config. So do bitsandbytes', which
        `quantization_of` gives as a plan's settings.
        """
        if not self.is_packed or quantization_of(self.config):
            return {}
        method = method_of(self.config)
        if method and (self.repository.revision or not self.has_weights()):
            if self.config.dtype is None:  # As gpt-oss's. Such files have the rest in 16 bits.
                set_parameter_dtypes(model, torch.bfloat16)
            return method.expected_formats(model)
        return self.weights(model).packed_formats

    def weights(self, model: Any, supplied: Collection[str] = ()) -> Weights:
        """The tensors for a skeleton. Call this before changing the skeleton or planning on it.

        As `from_pretrained` does, it amends the skeleton where only the files can tell: tied
        weights that are stored with different values are untied, and where the config names no
        dtype, the parameters take that of the files.
        """
        weights = Weights(model, self._files(model), supplied)
        if weights.unused_keys:
            self._refuse_strays(model, weights)
        if self.config.dtype is None:
            dtypes = (weights.dtype(name) for name in weights.names)
            set_parameter_dtypes(model, next(dtype for dtype in dtypes if dtype.is_floating_point))
        return weights

    def _files(self, model: Any) -> WeightFiles:
        if self.gguf:
            from lorapass.pretrained.gguf.weights import gguf_files

            return gguf_files(self.gguf, model)
        return weight_files(self.config, self.repository)

    def _refuse_strays(self, model: Any, weights: Weights) -> None:
        whole = whole_around(model, self.config)
        if whole is None and type(model.config) is not type(self.config):
            return  # It is a part of a model that we do not know.
        if strays := stray_keys(whole or model, weights.files, weights.unused_keys):
            others = f" and {len(strays) - 1} more" if len(strays) > 1 else ""
            raise ModelError(
                f"the checkpoint of model {self.name!r} holds {strays[0]!r}{others}, for which "
                f"{type(whole or model).__name__} has no place: its config does not describe it"
            )


def open_pretrained(name_or_folder: str | os.PathLike[str]) -> Pretrained:
    """Open a hub name, a GGUF file, or a folder with a config. Of a folder, fetches no weights."""
    return Pretrained(find_repository(name_or_folder))
