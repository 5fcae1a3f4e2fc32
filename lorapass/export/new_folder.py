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
        if os.path.ismount(target):  # As a container's volume is.
            raise RunError(
                f"{out} is a mount point, which no finished folder can replace: name a new folder "
                f"in it, such as {out / 'model'}"
            )
        with draft_folder(target) as draft:
            if target.exists():
                shutil.copymode(target, draft)
            yield draft
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None
