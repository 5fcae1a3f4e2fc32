"""Where a model's files are: a local folder, a GGUF file, or one revision of a hub repository."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from lorapass.conventions import ADAPTER_CONFIG_FILE
from lorapass.errors import ModelError
from lorapass.utils.json_object import read_object
from lorapass.utils.revisions import split_revision
from lorapass.utils.text import one_line

CONFIG_FILE = "config.json"
_GGUF = ".gguf"
_OTHER_REVISION = "--revision names another, such as main"


@dataclass(frozen=True)
class Repository:
    """A model's files. With a `revision`, a commit, `folder` is a cache that fills on demand.

    `gguf` is the file in that folder, if the model is one. No other file there belongs to it.
    """

    name: str
    folder: Path
    revision: str | None = None
    gguf: str | None = None

    @property
    def hub_name(self) -> str:
        return self.name.removesuffix(f"/{self.gguf}") if self.gguf else self.name

    @property
    def pinned_name(self) -> str:
        """The name under which `find_repository` finds these very files again."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def fetch(self, filename: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""
        path = self.folder / filename
        if path.is_file():
            return path
        return _download(self.hub_name, filename, self.revision) if self.revision else None

    def holds(self, filename: str) -> bool:
        """Whether the model is known to have this file. Downloads nothing."""
        if (self.folder / filename).is_file():
            return True
        if self.revision is None or huggingface_hub.is_offline_mode():
            return False
        if _is_known_absent(self.hub_name, filename, self.revision):
            return False
        try:
            return huggingface_hub.file_exists(self.hub_name, filename, revision=self.revision)
        except Exception as error:  # The hub client lets its HTTP library's errors through.
            raise ModelError(
                f"the hub did not tell whether model {self.name!r} has {filename} "
                f"({one_line(error)}). With HF_HUB_OFFLINE=1, only what is cached counts"
            ) from error


def find_repository(name_or_folder: str | os.PathLike[str]) -> Repository:
    """Locate a folder, a GGUF file, a hub name or `name@revision`, and fetch its config."""
    name = os.fspath(name_or_folder)
    if not name:
        raise ModelError("the model's name is empty: give a hub name, a folder or a GGUF file")
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        is_folder, is_file = folder.is_dir(), folder.is_file()
        has_config = (folder / CONFIG_FILE).is_file()
        is_gguf = is_file and (name.endswith(_GGUF) or _begins_as_gguf(folder))
    except OSError as error:
        raise ModelError(f"model {name!r} cannot be read: {error.strerror}") from None
    if has_config:
        return Repository(name, folder.absolute())
    if is_gguf:
        return Repository(name, folder.absolute().parent, gguf=folder.name)
    if is_folder:
        is_adapter = (folder / ADAPTER_CONFIG_FILE).is_file()
        hint = ": it holds an adapter, so name its base model" if is_adapter else ""
        if not is_adapter and (found := min(folder.glob(f"*{_GGUF}"), default=None)):
            hint = f": name one of its GGUF files, such as {found}"
        raise ModelError(f"model folder {name!r} has no {CONFIG_FILE}{hint}")
    if is_file:
        raise ModelError(
            f"model {name!r} is a file, and no GGUF file: name the folder that holds {CONFIG_FILE}"
        )
    hub_name, revision = split_revision(name)
    if hub_name.endswith(_GGUF):
        return _gguf_on_hub(hub_name, revision, isinstance(name_or_folder, str))
    if not isinstance(name_or_folder, str) or not _is_hub_name(hub_name):
        raise ModelError(f"model folder {name!r} does not exist")
    config = _download(hub_name, CONFIG_FILE, revision)
    if config is None and revision and huggingface_hub.is_offline_mode():
        raise ModelError(
            f"revision {revision!r} of model {hub_name!r} is not cached, and HF_HUB_OFFLINE is "
            f"set. {_OTHER_REVISION}"
        )
    if config is None:
        raise ModelError(
            f"model {name!r} is no folder, and the hub has no {CONFIG_FILE} for it. "
            f"A GGUF file there is named {hub_name}/FILE{_GGUF}"
        )
    # The cache names each snapshot by its commit. Pinning it keeps config and weights in step.
    return Repository(hub_name, config.parent, revision=config.parent.name)


def _begins_as_gguf(path: Path) -> bool:
    """Ollama names its files by their hashes."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _gguf_on_hub(name: str, revision: str | None, may_be_remote: bool) -> Repository:
    """Fetch `org/repository/file.gguf`."""
    parts = name.split("/")
    hub_name, filename = "/".join(parts[:2]), "/".join(parts[2:])
    is_local = not may_be_remote or ".." in parts or os.path.isdir(hub_name)  # noqa: PTH112
    if is_local or not filename or not _is_hub_name(hub_name):
        raise ModelError(f"model file {name!r} does not exist")
    if (path := _download(hub_name, filename, revision)) is None:
        raise ModelError(f"model {name!r} is no file, and {hub_name} on the hub has no {filename}")
    snapshot = path.parents[len(parts) - 3]
    return Repository(name, snapshot, snapshot.name, filename)


def read_json_object(path: Path) -> dict[str, Any]:
    return read_object(path, ModelError)


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        return False
    return True


def _is_known_absent(name: str, filename: str, revision: str) -> bool:
    """Whether the cache remembers that the hub has no such file."""
    cached = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision)
    return cached is huggingface_hub._CACHED_NO_EXIST


def _download(name: str, filename: str, revision: str | None) -> Path | None:
    offline = huggingface_hub.is_offline_mode()
    if revision and _is_known_absent(name, filename, revision):
        return None
    try:
        return Path(
            huggingface_hub.hf_hub_download(
                name, filename, revision=revision, local_files_only=offline
            )
        )
    except hub_errors.LocalEntryNotFoundError as error:
        if revision and offline:
            return None
        why = "HF_HUB_OFFLINE is set" if offline else error.__cause__
        raise ModelError(
            f"model {name!r} is no folder, its {filename} is not cached, "
            f"and the hub cannot be asked: {why}"
        ) from error
    except hub_errors.EntryNotFoundError:
        return None
    except hub_errors.RevisionNotFoundError as error:
        raise ModelError(
            f"model {name!r} has no revision {revision!r} on the hub. {_OTHER_REVISION}"
        ) from error
    except hub_errors.GatedRepoError as error:
        raise ModelError(
            f"model {name!r} is gated: ask for access on its hub page, then run `hf auth login`"
        ) from error
    except hub_errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"model {name!r} is no folder and is not on the hub. "
            "Check the name or, for a private model, run `hf auth login`"
        ) from error
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise ModelError(
            f"model {name!r} is no folder, and the hub did not deliver its {filename}: "
            f"{one_line(error)}"
        ) from error
