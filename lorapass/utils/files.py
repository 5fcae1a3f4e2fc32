"""Atomic file operations: a kill or a power cut leaves each either done or not begun."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

# Windows's ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION.
_IN_USE = (5, 32)
_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 2)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file, which holds either its old content or all of the new."""
    replace_files(path.parent, {path.name: content})


def replace_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write several files of a folder. All are on disk before any replaces its old one."""
    drafts = {name: _draft_of(folder / name) for name in contents}
    try:
        for name, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(contents[name])
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            _move(draft, folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """A new folder to fill, which becomes `target` if the block succeeds and is removed if not."""
    draft = _draft_of(target)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            if path.is_dir():
                _sync_folder(path)
            else:
                _sync(path, os.O_RDWR)  # Windows syncs only what is open for writing.
        rename_folder(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Delete the half-written files that killed processes left in a folder that is now locked."""
    for draft in filter(Path.is_file, folder.glob(".*.[0-9]*.draft")):
        draft.unlink()


def append_line(path: Path, line: str) -> None:
    """Add a line to a file. A full disk leaves no part of it."""
    size = path.stat().st_size
    try:
        with path.open("a", encoding="utf-8", newline="") as file:
            file.write(line + "\n")
    except OSError:
        os.truncate(path, size)
        raise


def rename_folder(source: Path, target: Path) -> None:
    """Rename a folder once its entries are on disk, and put its new name there too.

    It takes the place of an empty folder.
    """
    _sync_folder(source)
    if target.is_dir():  # Windows replaces no folder.
        target.rmdir()
    _move(source, target)
    _sync_folder(target.parent)


def _move(source: Path, target: Path) -> None:
    """Windows moves nothing that is open, and its virus scanner briefly opens each new file."""
    for seconds in (*_RETRY_SECONDS, None):
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if seconds is None or getattr(error, "winerror", None) not in _IN_USE:
                raise
            time.sleep(seconds)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.draft")


def _sync_folder(folder: Path) -> None:
    if hasattr(os, "O_DIRECTORY"):  # Windows opens no folder. Its file system journals them.
        _sync(folder, os.O_RDONLY | os.O_DIRECTORY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some shared file systems have no way to sync a folder.
            raise
    finally:
        os.close(descriptor)
