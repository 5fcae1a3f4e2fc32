"""Keeps a second run out of a folder. The kernel drops the lock when its process dies."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from lorapass.errors import RunError

LOCK_FILE = ".lorapass-lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder / LOCK_FILE
    while True:
        # A file, not the folder itself, whose lock NFS would keep to one host.
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(f"--out {folder} is in use by another run") from None
            if not _is_still_named(file.fileno(), path):
                continue  # Its last holder removed it between our open and our lock.
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def _is_still_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
