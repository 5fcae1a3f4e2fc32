"""What a run has recorded, such as its base and system prompt, for flags that are left out."""

import os
import reprlib
from pathlib import Path
from typing import Any

import click

from lorapass.adapters.folders import run_of
from lorapass.chat.conversations import SystemPrompt
from lorapass.cli.terminal import say
from lorapass.conventions import ADAPTER_CONFIG_FILE
from lorapass.data.values import LONE_SURROGATE
from lorapass.errors import AdapterError, DataError
from lorapass.training.run_folder import SETTINGS_FILE
from lorapass.training.system_prompt import SYSTEM_PROMPT_FILE, read_system_prompt
from lorapass.utils.image_settings import normalized_image_settings
from lorapass.utils.json_object import read_object
from lorapass.utils.revisions import adapter_revision, at_revision

_SHORTENED = reprlib.Repr()
_SHORTENED.maxstring = 100


def check_folder(adapter: Path | None) -> None:
    if adapter and not os.path.isdir(adapter):  # noqa: PTH112 (Path's raises on a long name)
        raise AdapterError(f"--adapter {adapter} is not a folder")


def base_model(model: str | None, revision: str | None, adapter: Path | None) -> str:
    """`--model` at `--revision`. Each that is left out is the one that the adapter names."""
    model = _named_base(adapter) if model is None else model
    if revision is None and adapter and (revision := adapter_revision(adapter, model)):
        say(f"using the base's revision {revision}, from {adapter}; --revision changes that")
    return at_revision(model, revision)


def _named_base(adapter: Path | None) -> str:
    if adapter is None:
        raise click.UsageError("Give --model, or an --adapter that names its base.")
    name = read_object(adapter / ADAPTER_CONFIG_FILE, AdapterError).get("base_model_name_or_path")
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise AdapterError(f"--adapter {adapter} names no base model: give --model")
    found = _located(name, adapter)
    say(f"using the base model {found}, which {adapter} names; --model changes that")
    return found


def system_prompt(flag: str | None, adapter: Path | None) -> SystemPrompt | None:
    """`--system`, which replaces any other, or else the one that the adapter was trained with."""
    if flag is not None:
        if LONE_SURROGATE.search(flag):
            raise DataError("--system is not valid UTF-8")
        return SystemPrompt(flag, replaces=True)
    if adapter is None or (text := read_system_prompt(run_of(adapter))) is None:
        return None
    say(
        f"using the system prompt of training, {_SHORTENED.repr(text)}, from "
        f"{run_of(adapter) / SYSTEM_PROMPT_FILE}; --system changes that, and --system '' drops it"
    )
    return SystemPrompt(text)


def image_settings(flag: str | None, adapter: Path | None) -> str | None:
    """`--image-settings`, or else those that the adapter was trained with."""
    if flag is not None or adapter is None:
        return flag
    if text := normalized_image_settings(_record_of(adapter).get("image_settings")):
        say(f"using the image settings of training, {text}; --image-settings changes that")
    return text


def _located(name: str, adapter: Path) -> str:
    """A name on the hub, or a folder or file that exists. No local name is sought on the hub."""
    record = _record_of(adapter)
    if record.get("model_revision"):
        return name
    # A relative path began where training ran, which is usually above the run.
    for start in (Path(), *adapter.resolve().parents):
        # Path's own methods raise on an unknown user, and on a name that is too long.
        folder = start / os.path.expanduser(name)  # noqa: PTH111
        if any(map(os.path.isfile, (folder / "config.json", folder))):
            return str(folder)
    if "model_revision" in record or Path(name).is_absolute() or name.startswith((".", "~")):
        raise AdapterError(
            f"--adapter {adapter} was trained on {name!r}, which is not here: give --model"
        )
    return name


def _record_of(adapter: Path) -> dict[str, Any]:
    settings = run_of(adapter) / SETTINGS_FILE
    return read_object(settings, AdapterError) if settings.is_file() else {}
