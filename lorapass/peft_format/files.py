"""PEFT's adapter folder: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from lorapass.conventions import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from lorapass.errors import AdapterError
from lorapass.peft_format.lora_config import QUANTIZATION
from lorapass.utils.files import replace_files
from lorapass.utils.json_object import read_object

CONFIG_FILE = ADAPTER_CONFIG_FILE
WEIGHTS_FILE = ADAPTER_WEIGHTS_FILE
FORMAT_VERSION = 1
KEEP_EXPERTS = "keep_experts"
_VERSION_KEY = "lorapass_format_version"
_ADAPTED = re.compile(r"base_model\.model\.(.+)\.lora_([AB]\.weight|embedding_[AB])")
_SAMPLE = re.compile(r"[^:]*:([0-9a-f]{4})*")
_MAX_CONFIG_BYTES = 2**24


@dataclass(frozen=True)
class AdapterMetadata:
    """What lorapass adds to PEFT's format. Each field is JSON in the file's metadata, or empty.

    `quantization` has the plan's settings for the base, and `base` a sample of each of its tensors.
    `model` has the `class` that was trained, and the `settings` of its config that describe a head.
    `folded` has the key of each weight that is stored with its adapter added, and its site's name.
    """

    quantization: Mapping[str, Any] = field(default_factory=dict)
    base: Mapping[str, str] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    folded: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, metadata: Mapping[str, str], path: Path) -> Self:
        """Parse a safetensors file's metadata, and refuse what is damaged or too new."""
        version = metadata.get(_VERSION_KEY, "1")
        if not version.isdecimal() or int(version) > FORMAT_VERSION:
            raise AdapterError(f"{path} has format version {version!r}: upgrade lorapass")
        try:
            texts = (metadata.get(f"lorapass_{each.name}", "{}") for each in fields(cls))
            record = cls(*(dict(json.loads(text)) for text in texts))
            is_whole = all(map(_SAMPLE.fullmatch, record.base.values()))
        except (ValueError, TypeError, RecursionError):
            is_whole = False
        if not is_whole or not all(isinstance(name, str) for name in record.folded.values()):
            raise AdapterError(f"cannot read {path}: its metadata is damaged")
        return record

    @property
    def metadata(self) -> dict[str, str]:
        own = {f"lorapass_{k}": json.dumps(v, sort_keys=True) for k, v in vars(self).items() if v}
        return {"format": "pt", _VERSION_KEY: str(FORMAT_VERSION), **own}

    @property
    def plan_settings(self) -> dict[str, Any]:
        known = {k: self.quantization[k] for k in QUANTIZATION if k in self.quantization}
        return known | ({KEEP_EXPERTS: True} if self.quantization.get(KEEP_EXPERTS) else {})

    def with_folded(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config with those linears among its targets, which PEFT is not told of."""
        targets, names = config.get("target_modules"), list(self.folded.values())
        if names and isinstance(targets, str):
            targets = "|".join([targets, *map(re.escape, names)])
        elif names and isinstance(targets, list):
            targets = [*targets, *names]
        return {**config, "target_modules": targets}


def write_adapter(
    folder: Path, config: Mapping[str, Any], tensors: dict[str, Tensor], record: AdapterMetadata
) -> None:
    contents = {
        WEIGHTS_FILE: _with_sorted_header(safetensors.torch.save(tensors, record.metadata)),
        CONFIG_FILE: (json.dumps(config, indent=2) + "\n").encode(),
    }
    write_files(folder, contents)


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write files into an adapter's folder, all or none."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_files(folder, contents)
    except OSError as error:
        raise AdapterError(f"cannot write an adapter to {folder}: {error.strerror}") from None


def _split(content: bytes) -> tuple[dict[str, Any], memoryview]:
    """A safetensors file's header, and its values."""
    size = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + size]), memoryview(content)[8 + size :]


def _with_sorted_header(content: bytes) -> bytes:
    """The file with its header sorted, so that equal adapters are equal files."""
    entries, values = _split(content)
    header = json.dumps(entries, sort_keys=True).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + values


def adapted_modules(keys: Iterable[str]) -> set[str]:
    return {match[1] for key in keys if (match := _ADAPTED.fullmatch(key))}


def read_header(folder: Path) -> tuple[set[str], AdapterMetadata]:
    """The adapted modules and the record. Both are empty if `read_weights` would refuse it."""
    path = folder / WEIGHTS_FILE
    try:
        with safetensors.safe_open(path, "pt") as file:
            return adapted_modules(file.keys()), AdapterMetadata.of(file.metadata() or {}, path)
    except (OSError, SafetensorError, AdapterError):
        return set(), AdapterMetadata()


def read_config(path: Path) -> dict[str, Any]:
    return read_object(path, AdapterError, _MAX_CONFIG_BYTES)


def read_weights(folder: Path) -> tuple[dict[str, Tensor], AdapterMetadata]:
    """The tensors and the metadata of the adapter in a folder."""
    path = folder / WEIGHTS_FILE
    if not path.is_file():
        is_pickled = (folder / "adapter_model.bin").exists()
        hint = " (lorapass loads no pickles: save it again with PEFT)" if is_pickled else ""
        raise AdapterError(f"{path} does not exist{hint}")
    try:
        # Mapped tensors would keep Windows from replacing the file.
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            record = AdapterMetadata.of(file.metadata() or {}, path)
            return {key: file.get_tensor(key) for key in file.keys()}, record  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise AdapterError(f"cannot read {path}: {error}") from None


def parse_weights(content: bytes, path: Path) -> tuple[dict[str, Tensor], AdapterMetadata]:
    """The tensors and the metadata in the bytes of a file that is known to be whole."""
    metadata = _split(content)[0].get("__metadata__", {})
    return safetensors.torch.load(content), AdapterMetadata.of(metadata, path)
