"""The 4-bit weights of a checkpoint that bitsandbytes has quantized."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from lorapass.errors import ModelError
from lorapass.pretrained.tensors.safetensors_files import TensorFiles
from lorapass.runtime.quant.bitsandbytes import Packed, packed_format, packed_weight

_STATE = ".quant_state.bitsandbytes__"
_TENSORS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


class PackedFiles:
    """A checkpoint's 4-bit weights. `formats` is by the key of each weight's codes."""

    def __init__(self, files: TensorFiles) -> None:
        self._files = files
        self._settings: dict[str, dict[str, Any]] = {}
        self.formats = {}
        for state_key in (key for key in files.keys if _STATE in key):
            key = state_key.partition(_STATE)[0]
            with _refusing(key):
                self._settings[key] = dict(json.loads(files.read(state_key).numpy().tobytes()))
                self.formats[key] = packed_format(self._settings[key])

    @property
    def weight_keys(self) -> list[str]:
        """All of the checkpoint's keys, but for those of scales and settings."""
        parts = {f"{key}.{name}" for key in self.formats for name in _TENSORS}
        return [key for key in self._files.keys if key not in parts and _STATE not in key]

    def read(self, key: str) -> Packed:
        present = (name for name in _TENSORS if f"{key}.{name}" in self._files.keys)
        tensors = {name: self._files.read(f"{key}.{name}") for name in present}
        with _refusing(key):
            return packed_weight(self._files.read(key), self._settings[key] | tensors)


def quantization_of(config: Any) -> dict[str, Any] | None:
    """The plan settings that a config's `quantization_config` fixes. Other methods are refused."""
    found = (
        getattr(each, "quantization_config", None) for each in (config, config.get_text_config())
    )
    stated = next(filter(None, found), None)
    if stated is None:
        return None
    stated = stated if isinstance(stated, dict) else stated.to_dict()
    if not (stated.get("load_in_4bit") or stated.get("_load_in_4bit")):
        raise ModelError(
            f"model {config.name_or_path!r} is already quantized ({stated.get('quant_method')}), "
            "and of such checkpoints lorapass reads only bitsandbytes' 4-bit ones"
        )
    return {
        "quant": stated.get("bnb_4bit_quant_type", "fp4"),
        "double_quant": bool(stated.get("bnb_4bit_use_double_quant")),
    }


@contextlib.contextmanager
def _refusing(key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"the 4-bit weight {key!r} cannot be used: it has {error}") from None
