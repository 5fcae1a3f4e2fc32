"""PEFT's adapter folder: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from lorapass.errors import AdapterError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
FORMAT_VERSION = 1
_VERSION_KEY = "lorapass_format_version"
_MAX_CONFIG_BYTES = 2**24

# Options of PEFT that change what an adapter computes or holds.
_UNSUPPORTED = (
    *("use_rslora", "use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save"),
    *("rank_pattern", "alpha_pattern", "layer_replication", "trainable_token_indices"),
    *("target_parameters", "alora_invocation_tokens", "arrow_config"),
)
# These initialisations rewrite the base weights, so their adapters do not fit the plain model.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def write_adapter(folder: Path, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """Both files are written in full before either replaces an earlier one."""
    metadata = {"format": "pt", _VERSION_KEY: str(FORMAT_VERSION)}
    # safetensors writes the two entries in either order, but equal adapters should be equal files.
    ours, theirs = (f'"{key}":"{metadata[key]}"'.encode() for key in (_VERSION_KEY, "format"))
    weights = safetensors.torch.save(tensors, metadata)
    contents = {
        WEIGHTS_FILE: weights.replace(ours + b"," + theirs, theirs + b"," + ours, 1),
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


def read_config(folder: Path) -> dict[str, Any]:
    """The config of a plain LoRA adapter. Any other kind is refused by the option's name."""
    path = folder / CONFIG_FILE
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise AdapterError(f"{path} must hold a JSON object")
    if str(config.get("peft_type")).upper() != "LORA":
        raise AdapterError(f"{path}: peft_type is {config.get('peft_type')!r}, not 'LORA'")
    for key, kinds in (("r", (int,)), ("lora_alpha", (int, float))):
        if type(config.get(key)) not in kinds or not 0 < config[key] < float("inf"):
            raise AdapterError(f"{path}: {key} is {config.get(key)!r}, not a number above 0")
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("bias", "none") != "none":
        unsupported.append("bias")
    if str(config.get("init_lora_weights")).startswith(_CHANGES_BASE):
        unsupported.append("init_lora_weights")
    if unsupported:
        key = unsupported[0]
        raise AdapterError(f"{path}: {key}={config[key]!r} is not implemented in this version")
    return config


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
