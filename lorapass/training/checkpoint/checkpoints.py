"""A run's checkpoints on disk: one folder each, whole or absent, with checksums."""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapass.errors import RunError
from lorapass.notices import notice
from lorapass.utils.files import rename_folder, replace_file

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"

_NAME = re.compile(r"step-([0-9]{8,})")
_DAMAGED = ".damaged"
_MAX_MANIFEST_BYTES = 2**24


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that was read and checked: its JSON state, and its files' bytes by name."""

    path: Path
    step: int
    state: dict[str, Any]
    files: dict[str, bytes]


class _Damage(Exception):
    """Says what is wrong with a checkpoint."""


class Checkpoints:
    """A run's folder of checkpoints. Each is written as `draft`, and named once it is complete."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.draft = folder / ".draft"
        self._discarded = folder / ".discarded"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        found = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in found if match)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def newest(self) -> Checkpoint | None:
        """The newest whole one, or None if there is none at all. Changes nothing."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return _read(self.path(step), step)
            except _Damage as damage:
                notice(f"the checkpoint {self.path(step)} is damaged, and not used: {damage}")
        if steps:
            raise RunError(
                f"every checkpoint in {self.folder} is damaged. To start again, choose another "
                "folder, or pass --overwrite in place of --resume."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename those that `newest` passed over, so that they never count as kept."""
        for damaged in (self.path(later) for later in self.steps() if later > step):
            aside = damaged.with_suffix(_DAMAGED)
            self._discard(aside)
            damaged.rename(aside)

    def begin_draft(self) -> Path:
        """Make an empty `draft`, and return its path."""
        self.tidy()
        self.draft.mkdir(parents=True)
        return self.draft

    def commit_draft(
        self, step: int, state: Mapping[str, Any], files: Mapping[str, bytes], keep: int
    ) -> None:
        """Add `files` to what the draft holds, name it, and only then drop the oldest."""
        for name, content in files.items():
            replace_file(self.draft / name, content)
        checksums = {path.name: _checksum(path.read_bytes()) for path in self.draft.iterdir()}
        body = {"format_version": FORMAT_VERSION, "step": step, "state": state, "files": checksums}
        manifest = json.dumps({**body, "sha256": _checksum_of_json(body)}, indent=2) + "\n"
        replace_file(self.draft / MANIFEST_FILE, manifest.encode())
        rename_folder(self.draft, self.path(step))
        for old in self.steps()[:-keep]:
            self._discard(self.path(old))

    def discard_all(self) -> None:
        for path in list(self.folder.glob("step-*")):
            if _NAME.fullmatch(path.name.removesuffix(_DAMAGED)):
                self._discard(path)
        self.tidy()

    def tidy(self) -> None:
        """Remove what a failed or killed save has left."""
        for leftover in (self.draft, self._discarded):
            shutil.rmtree(leftover, ignore_errors=True)
        with contextlib.suppress(OSError):  # Only an empty folder goes.
            self.folder.rmdir()

    def _discard(self, path: Path) -> None:
        """Delete a checkpoint, renaming it first so that a kill leaves no half under its name."""
        shutil.rmtree(self._discarded, ignore_errors=True)
        if path.is_symlink() or path.is_file():
            path.unlink()
        elif path.exists():
            shutil.rmtree(path.rename(self._discarded))


def _read(folder: Path, step: int) -> Checkpoint:
    manifest = _read_manifest(folder)
    if manifest.get("step") != step:
        raise _Damage(f"it holds step {manifest.get('step')}")
    files = {name: _read_file(folder / name) for name in manifest["files"]}
    for name, content in files.items():
        if _checksum(content) != manifest["files"][name]:
            raise _Damage(f"{name} does not match its checksum")
    return Checkpoint(folder, step, manifest["state"], files)


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(_read_file(folder / MANIFEST_FILE, _MAX_MANIFEST_BYTES))
    except (ValueError, RecursionError) as error:
        raise _Damage(f"{MANIFEST_FILE} is not valid JSON: {error}") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if type(version) is not int:
        raise _Damage(f"{MANIFEST_FILE} has no format_version")
    if version > FORMAT_VERSION:
        raise RunError(
            f"the checkpoint {folder} has format_version {version}, from a newer lorapass; this "
            f"one reads up to {FORMAT_VERSION}. Upgrade lorapass."
        )
    if manifest.pop("sha256", None) != _checksum_of_json(manifest):
        raise _Damage(f"{MANIFEST_FILE} does not match its checksum")
    return manifest


def _read_file(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise _Damage(f"{path.name} cannot be read: {error.strerror}") from None


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum_of_json(value: Any) -> str:
    return _checksum(json.dumps(value, sort_keys=True).encode())
