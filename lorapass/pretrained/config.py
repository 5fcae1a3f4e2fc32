"""Read a model's config and its generation settings."""

import json
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import transformers

from lorapass.errors import ModelError, did_you_mean
from lorapass.pretrained.gguf.requirement import require_transformers
from lorapass.pretrained.limits import MAX_FILE_BYTES, check_settings
from lorapass.pretrained.repository import CONFIG_FILE, Repository, read_json_object
from lorapass.utils.text import one_line

if TYPE_CHECKING:
    from lorapass.pretrained.gguf.header import Header

GENERATION_FILE = "generation_config.json"


def read_gguf(repository: Repository) -> "Header | None":
    """The header of the model's GGUF file, if it is one."""
    if repository.gguf is None:
        return None
    require_transformers("a GGUF file as the base")
    from lorapass.pretrained.gguf.header import read_header

    beside = PurePosixPath(repository.gguf).with_name
    return read_header(
        repository.folder / repository.gguf, lambda name: repository.fetch(str(beside(name)))
    )


def read_config(repository: Repository) -> Any:
    """The model's transformers config, checked against the limits."""
    if header := read_gguf(repository):
        from lorapass.pretrained.gguf.settings import gguf_config

        return gguf_config(header, repository.name)
    where = f"{CONFIG_FILE} of model {repository.name!r}"
    settings = _read_settings(repository.folder / CONFIG_FILE)
    if json.detect_encoding((repository.folder / CONFIG_FILE).read_bytes()) != "utf-8":
        raise ModelError(
            f"{where} has a byte-order mark or is not in UTF-8, so transformers cannot read it: "
            "save it as UTF-8 without that mark"
        )
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        raise ModelError(f"{where} names no model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        hint = (
            " It comes with code of its own, which lorapass never runs."
            if "auto_map" in settings
            else did_you_mean(model_type, transformers.CONFIG_MAPPING.keys())
        )
        raise ModelError(
            f"{where} has model_type {model_type!r}, "
            f"which transformers {transformers.__version__} does not know.{hint}"
        )
    if not isinstance(classes := settings.get("architectures"), list | str | None):
        raise ModelError(f"{where} is invalid: architectures is {classes!r:.50}, not a list")
    check_settings(settings, transformers.CONFIG_MAPPING[model_type], where)
    try:
        config = transformers.AutoConfig.from_pretrained(repository.folder, trust_remote_code=False)
    except Exception as error:  # Each config class validates with errors of its own.
        raise ModelError(f"{where} is invalid: {one_line(error)}") from error
    config.name_or_path = repository.name
    return config


def read_generation_config(repository: Repository) -> Any:
    """The model's generation settings."""
    if header := read_gguf(repository):
        from lorapass.pretrained.gguf.settings import generation_settings

        return transformers.GenerationConfig(**generation_settings(header))
    path = repository.fetch(GENERATION_FILE)
    # Older checkpoints keep these settings in config.json.
    settings = _read_settings(path or repository.folder / CONFIG_FILE)
    try:
        _check_end_tokens(settings.get("eos_token_id"))
        if path is None:
            return transformers.GenerationConfig.from_model_config(settings)
        return transformers.GenerationConfig.from_dict(settings)
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"{GENERATION_FILE if path else CONFIG_FILE} of model {repository.name!r} "
            f"has invalid generation settings: {one_line(error)}"
        ) from error


def _check_end_tokens(stated: object) -> None:
    ids = stated if isinstance(stated, list) else [stated]
    if stated is not None and not all(type(each) is int for each in ids):
        raise ValueError(f"eos_token_id is {stated!r:.50}, not a token's number or a list of them")


def _read_settings(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ModelError(
            f"{path} has {size:,} bytes, above the limit of {MAX_FILE_BYTES >> 20} MiB"
        )
    return read_json_object(path)
