"""PEFT's adapter folder: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from lorapass.conventions import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from lorapass.errors import AdapterError
from lorapass.json_object import read_object
from lorapass.plan import QUANTIZATION

CONFIG_FILE = ADAPTER_CONFIG_FILE
WEIGHTS_FILE = ADAPTER_WEIGHTS_FILE
FORMAT_VERSION = 1
KEEP_EXPERTS = "keep_experts"
_VERSION_KEY = "lorapass_format_version"
_QUANTIZATION_KEY = "lorapass_quantization"
_ADAPTED = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_MAX_CONFIG_BYTES = 2**24


def write_adapter(
    folder: Path,
    config: Mapping[str, Any],
    tensors: dict[str, Tensor],
    quantization: Mapping[str, Any],
) -> None:
    """Both files are written in full before either replaces an earlier one."""
    metadata = {
        "format": "pt",
        _VERSION_KEY: str(FORMAT_VERSION),
        _QUANTIZATION_KEY: json.dumps(quantization),
    }
    contents = {
        WEIGHTS_FILE: _with_sorted_header(safetensors.torch.save(tensors, metadata)),
        CONFIG_FILE: (json.dumps(config, indent=2) + "\n").encode(),
    }
    drafts = {name: folder / f".{name}.{os.getpid()}.draft" for name in contents}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name, draft in drafts.items():
                with draft.open("wb") as file:
                    file.write(contents[name])
                    file.flush()
                    os.fsync(file.fileno())
            for name, draft in drafts.items():
                draft.replace(folder / name)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise AdapterError(f"cannot write an adapter to {folder}: {error.strerror}") from None


def _with_sorted_header(content: bytes) -> bytes:
    """safetensors writes metadata in any order, but equal adapters should be equal files."""
    size = int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8 : 8 + size]), sort_keys=True).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[8 + size :]


def adapted_modules(keys: Iterable[str]) -> set[str]:
    return {match[1] for key in keys if (match := _ADAPTED.fullmatch(key))}


def read_header(folder: Path) -> tuple[set[str], dict[str, Any]]:
    """The adapted modules and, if lorapass wrote the file, the plan's settings for the base.

    Both are empty if the file cannot tell; reading its tensors says why.
    """
    try:
        with safetensors.safe_open(folder / WEIGHTS_FILE, "pt") as file:
            recorded = json.loads((file.metadata() or {}).get(_QUANTIZATION_KEY, "{}"))
            base = {name: recorded[name] for name in QUANTIZATION if name in recorded}
            # Files from before lorapass could quantize experts do not say.
            if recorded and recorded.get(KEEP_EXPERTS, True):
                base[KEEP_EXPERTS] = True
            return adapted_modules(file.keys()), base
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError):
        return set(), {}


def read_config(path: Path) -> dict[str, Any]:
    return read_object(path, AdapterError, _MAX_CONFIG_BYTES)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = folder / WEIGHTS_FILE
    if not path.is_file():
        is_pickled = (folder / "adapter_model.bin").exists()
        hint = " (lorapass reads no pickles: save it again with PEFT)" if is_pickled else ""
        raise AdapterError(f"{path} does not exist{hint}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, "1")
            if not version.isdecimal() or int(version) > FORMAT_VERSION:
                raise AdapterError(f"{path} has format version {version!r}: upgrade lorapass")
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise AdapterError(f"cannot read {path}: {error}") from None
