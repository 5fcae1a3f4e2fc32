"""The chat format of training, for a runtime that would otherwise take the base's."""

from pathlib import Path
from typing import Any

from lorapass.adapters.folders import run_of, tokenizer_folder, tokenizer_of
from lorapass.chat.chat_format import ChatFormat
from lorapass.export.merged_source import MergedSource
from lorapass.training.run_folder import SETTINGS_FILE

TEMPLATE_FILE = "chat_template.jinja"


def chat_format_of(source: MergedSource) -> ChatFormat:
    """The format in which `generate` prompts the model. Its tokenizer has a template."""
    tokenizer = tokenizer_of(source.checkpoint.pretrained, source.stored.folder)
    chat = ChatFormat(tokenizer, source.model.config, source.model.generation_config)
    if not tokenizer.chat_template:
        chat.end_token_ids()  # It tells of the format that stands in.
        tokenizer.chat_template = chat.own_template()
    return chat


def restore_own_template(tokenizer: Any, adapter: Path) -> bool:
    """Give a tokenizer without a template ours, if the adapter is a run's, which has used that."""
    if tokenizer.chat_template or not _is_from_run(adapter):
        return False
    tokenizer.chat_template = ChatFormat(tokenizer).own_template()
    return True


def write_own_template(folder: Path, source: MergedSource) -> bool:
    """Write the template of training beside an adapter, if the base has another or none."""
    pretrained, adapter = source.checkpoint.pretrained, source.stored.folder
    if not tokenizer_folder(adapter) and not _is_from_run(adapter):
        return False
    own = tokenizer_of(pretrained, adapter)
    restore_own_template(own, adapter)
    if not own.chat_template or own.chat_template == pretrained.tokenizer().chat_template:
        return False
    (folder / TEMPLATE_FILE).write_bytes(own.get_chat_template().encode())
    return True


def _is_from_run(adapter: Path) -> bool:
    return (run_of(adapter) / SETTINGS_FILE).is_file()
