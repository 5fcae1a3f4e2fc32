"""The folder that a merge or an export writes, which appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from lorapass.errors import RunError
from lorapass.utils.files import draft_folder


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A draft, which becomes `out` if the block succeeds. An empty `out` keeps its permissions."""
    target = out.resolve()
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise RunError(f"{out} already exists and is not empty: choose a new folder")
        # A container's volume is a mount point. A shell would be left in a deleted folder.
        if target.exists() and (os.path.ismount(target) or target.samefile(os.curdir)):
            what = "a mount point" if os.path.ismount(target) else "the current folder"
            raise RunError(
                f"{out} is {what}, which no finished folder can replace: name a new folder in it, "
                f"such as {out / 'model'}"
            )
        with draft_folder(target) as draft:
            if target.exists():
                shutil.copymode(target, draft)
            yield draft
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None
