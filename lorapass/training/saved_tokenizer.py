"""The tokenizer in a run's folder, for an adapter that the base's own does not serve."""

import copy
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from lorapass.adapters.folders import tokenizer_folder
from lorapass.chat.images import ImageFormat, is_processor
from lorapass.chat.template import Template
from lorapass.errors import RunError
from lorapass.notices import notice
from lorapass.utils.files import replace_file
from lorapass.utils.json_object import read_object

# The checksum of each file that a run has written, by its name.
_LISTING = ".lorapass-tokenizer"
FORMAT_VERSION = 1


def tokenizer_to_save(tokenizer: Any, adapter: Path | None, is_gguf: bool = False) -> Any | None:
    """The tokenizer, if it has our chat format, or came with the starting `adapter` or a GGUF.

    That of a processor also if it has taken the processor's template.
    """
    if is_processor(processor := tokenizer):
        tokenizer = ImageFormat(processor).tokenizer
        if tokenizer.chat_template != processor.tokenizer.chat_template:
            return tokenizer
    if own_format := Template(tokenizer, (), None).default:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = own_format
    return tokenizer if own_format or is_gguf or tokenizer_folder(adapter) else None


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="lorapass-") as scratch:
        tokenizer.save_pretrained(scratch)
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir() if path.is_file()}


def save_tokenizer(folder: Path, tokenizer: Any | None) -> None:
    """Save the tokenizer, if any, and remove an earlier run's, which would be taken for it."""
    _remove_unedited(folder)
    if tokenizer is None:
        return
    files = tokenizer_files(tokenizer)
    if others := sorted(name for name in files if os.path.lexists(folder / name)):
        notice(
            f"{folder / others[0]} was not written by lorapass, so it stays, and the run's "
            "tokenizer is not saved. Choose an --out without tokenizer files to get it"
        )
        return
    checksums = {name: _checksum(content) for name, content in files.items()}
    replace_file(
        folder / _LISTING, json.dumps({"format_version": FORMAT_VERSION, **checksums}).encode()
    )
    for name, content in files.items():
        replace_file(folder / name, content)


def _remove_unedited(folder: Path) -> None:
    try:
        checksums = read_object(folder / _LISTING, RunError)
    except RunError:
        return  # Without a whole listing, no file is known to be a run's.
    if checksums.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        return
    ours = [path for path in folder.iterdir() if path.name in checksums]
    if all(_checksum(path.read_bytes()) == checksums[path.name] for path in ours):
        for path in ours:
            path.unlink()
    (folder / _LISTING).unlink()


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
