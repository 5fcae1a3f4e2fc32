"""All of a merged checkpoint but its tensors: the base's own files, changed where they must be."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from lorapass.adapters.folders import has_tokenizer, tokenizer_folder
from lorapass.api.load import PretrainedSource
from lorapass.chat.chat_format import ChatFormat
from lorapass.conventions import ADAPTER_CONFIG_FILE
from lorapass.errors import DataError, ModelError
from lorapass.export.chat_files import restore_own_template
from lorapass.notices import notice
from lorapass.pretrained import Pretrained
from lorapass.pretrained.config import GENERATION_FILE
from lorapass.pretrained.processor import PROCESSOR_FILES, open_processor, reads_images
from lorapass.pretrained.repository import CONFIG_FILE, Repository, read_json_object
from lorapass.utils.image_settings import parse_image_settings
from lorapass.utils.text import one_line

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|keras|msgpack|nemo|ot|npz|onnx\w*|tflite|mlmodel)"
    r"(\.index\.json)?"
)
# They describe what the base's folder was, and would mislead a loader or a Trainer.
_STALE = (ADAPTER_CONFIG_FILE, "trainer_state.json", "quantize_config.json", "quant_config.json")
# transformers no longer writes these, but lets them overrule the tokenizer that it has written.
_OLD_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
_PROCESSING = re.compile(r"template|tokenizer|processor")
_MODULES_FILE = "modules.json"  # A sentence encoder's list of its subfolders.


def write_side_files(
    folder: Path, checkpoint: PretrainedSource, config: Any, adapter: Path
) -> None:
    """Write the configs, the tokenizer and the rest. `config` is the merged model's."""
    pretrained, model = checkpoint.pretrained, checkpoint.model
    if pretrained.gguf:
        pretrained.config.save_pretrained(folder)
    for name in () if pretrained.gguf else _side_files(pretrained.repository):
        if source := pretrained.repository.fetch(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)
    settings = read_json_object(folder / CONFIG_FILE)
    # Twice, as a config may derive one setting from another, as T5 does its scale from its ties.
    for _ in range(2):
        _apply_changes(settings, type(config).from_pretrained(folder).to_dict(), config.to_dict())
        _write_json(folder / CONFIG_FILE, settings)
    tokenizer = _write_tokenizer(folder, checkpoint, adapter)
    if model.can_generate():
        _write_generation_config(folder, model, tokenizer)


def write_image_settings(folder: Path, pretrained: Pretrained, settings: str | None) -> None:
    """Give the copied processor these settings, in the file from which it reads them."""
    if not (changes := parse_image_settings(settings)) or not reads_images(pretrained):
        return
    open_processor(pretrained, pretrained.tokenizer(), settings)  # It refuses wrong ones.
    whole, own = (folder / name for name in PROCESSOR_FILES)
    if whole.is_file() and "image_processor" in (nested := read_json_object(whole)):
        _write_json(whole, nested | {"image_processor": nested["image_processor"] | changes})
    else:
        _write_json(own, read_json_object(own) | changes)


def _side_files(repository: Repository) -> Iterator[str]:
    """The base's files to copy: no weights, and only subfolders that are a part of the model."""
    names = _listing(repository)
    listed = repository.fetch(_MODULES_FILE) if _MODULES_FILE in names else None
    modules = listed.read_text(errors="replace") if listed else ""
    for name in names:
        first, is_nested, _ = name.partition("/")
        if is_nested:
            is_kept = json.dumps(first) in modules or bool(_PROCESSING.search(first))
        else:
            is_kept = not _WEIGHTS.fullmatch(name) and name not in _STALE
        if is_kept and not first.startswith("."):
            yield name


def _listing(repository: Repository) -> list[str]:
    if repository.revision and not huggingface_hub.is_offline_mode():
        try:
            return huggingface_hub.list_repo_files(repository.name, revision=repository.revision)
        except Exception as error:  # The hub client lets its HTTP library's errors through.
            notice(
                f"the hub did not list the model's files ({one_line(error)}), so the merged "
                "checkpoint gets only those that are cached. Merge again online for the rest"
            )
    files = (path for path in repository.folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(repository.folder).as_posix() for path in files)


def _apply_changes(settings: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Change a config file's `settings` where `after` differs from `before`, and nowhere else."""
    for key in before.keys() - after.keys():
        settings.pop(key, None)
    for key, value in after.items():
        if key.endswith("config") and all(isinstance(d.get(key), dict) for d in (settings, before)):
            _apply_changes(settings[key], before[key], value)
        elif value != before.get(key) and not key.startswith("_"):
            settings[key] = value
    if "torch_dtype" in settings and "dtype" in settings:
        settings["torch_dtype"] = settings["dtype"]


def _write_tokenizer(folder: Path, checkpoint: PretrainedSource, adapter: Path) -> Any:
    """Write and return the tokenizer that was trained with, if there is one."""
    own = tokenizer_folder(adapter)
    try:
        tokenizer = checkpoint.pretrained.tokenizer(own)
    except ModelError as error:
        if own:
            raise
        if checkpoint.model.main_input_name == "input_ids":
            notice(f"the merged checkpoint has no tokenizer: {error}")
        return None
    for name in _OLD_TOKEN_FILES if own else ():
        (folder / name).unlink(missing_ok=True)
    if restore_own_template(tokenizer, adapter) or own or not has_tokenizer(folder):
        tokenizer.save_pretrained(folder)
    return tokenizer


def _write_generation_config(folder: Path, model: Any, tokenizer: Any) -> None:
    """Write the base's generation settings, with the chat format's end tokens added."""
    path, generation = folder / GENERATION_FILE, model.generation_config
    # Its own `save_pretrained` refuses settings that many published checkpoints have.
    settings = read_json_object(path) if path.is_file() else json.loads(generation.to_json_string())
    # With this set, transformers would take the end token from config.json again.
    settings.pop("_from_model_config", None)
    stated = generation.eos_token_id
    stated = [stated] if isinstance(stated, int) else list(stated or ())
    if added := [token for token in _trained_ends(model, tokenizer) if token not in stated]:
        settings["eos_token_id"] = stated + added
    _write_json(path, settings)


def _trained_ends(model: Any, tokenizer: Any) -> list[int]:
    if tokenizer is None or not tokenizer.chat_template:
        return []
    try:
        return ChatFormat(tokenizer, model.config, model.generation_config).end_token_ids()
    except DataError as error:
        notice(f"the merged checkpoint keeps its end tokens, as no answer can be written: {error}")
        return []


def _write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")
