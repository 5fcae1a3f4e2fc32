"""Which files a name stands for: itself, those of a dataset folder, or those on the hub."""

import dataclasses
import functools
import glob
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from lorapass.data.options import DataOptions, flag_of
from lorapass.data.readers import format_suffix
from lorapass.data.splits import DATA_SUFFIXES, choose_files
from lorapass.errors import DataError, did_you_mean
from lorapass.notices import notice
from lorapass.utils.text import one_line

_HUB_PREFIX = re.compile(r"hf:(/+datasets/)?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[a-z]{2,8}")


@dataclasses.dataclass(frozen=True)
class SomeRows:
    """One side of a split of some sources. `chosen` has a byte for each of their rows."""

    paths: tuple[Path, ...]
    chosen: bytes
    is_held_out: bool = False


Sources = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | SomeRows


def paths_of(sources: Sources) -> list[Path]:
    if isinstance(sources, SomeRows):
        return list(sources.paths)
    return [Path(sources)] if isinstance(sources, str | os.PathLike) else list(map(Path, sources))


def data_files(path: Path, options: DataOptions) -> list[Path]:
    """The files to read for a file's path, a folder's, or a hub dataset's name."""
    try:
        is_folder = stat.S_ISDIR(path.stat().st_mode)
    except OSError as error:
        if name := hub_name(path):
            same_files = dataclasses.replace(options, template_date=None, kind=DataOptions.kind)
            return download_split(name, same_files)
        nearest = did_you_mean(path.name, glob.glob("*", root_dir=path.parent))  # noqa: PTH207
        raise DataError(f"cannot read the data file {path}: {error.strerror}.{nearest}") from None
    if is_folder:
        names = choose_files(str(path), _names_in(path), path.joinpath, options)
        return [path / name for name in names]
    for field in ("eval_split",) if options.held_out else ("split", "subset"):
        if getattr(options, field) not in (None, "train"):
            notice(f"{path} is one file, so {flag_of(field)} does not apply to it")
    return [path]


# Cached, so that checking and tokenizing read the same revision.
@functools.cache
def download_split(name: str, options: DataOptions) -> list[Path]:
    """The data files of one split of a hub dataset. No code from the hub is run."""
    from huggingface_hub import dataset_info, hf_hub_download

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, repo_type="dataset", revision=info.sha))

    try:
        info = dataset_info(name, timeout=5)
        names = [file.rfilename for file in info.siblings or ()]
        return [fetch(file) for file in choose_files(name, names, fetch, options)]
    except DataError:
        raise
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise DataError(
            f"{name}: no such file or folder, and the hub did not deliver a dataset of that name "
            f"({one_line(error)}). For a private or gated one, run `hf auth login`. "
            f"Offline, give the folder of `hf download {name} --repo-type dataset --local-dir DIR`"
        ) from None


def hub_name(path: Path) -> str | None:
    """Only `owner/name` is looked up, and not if it reads as a mistyped path."""
    text = path.as_posix()
    if prefix := _HUB_PREFIX.match(text):
        return text[prefix.end() :]
    suffix = format_suffix(text) or path.suffix
    is_file_name = suffix in DATA_SUFFIXES or _FILE_SUFFIX.fullmatch(suffix)
    is_name = _HUB_NAME.fullmatch(text) and not is_file_name and not os.path.lexists(path.parent)
    return text if is_name else None


def _names_in(folder: Path) -> list[str]:
    """The relative path of each file below `folder`, but for those in hidden folders."""

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot read the data folder {error.filename}: {error.strerror}")

    names, root, seen = [], folder.resolve(), set()

    def is_new(path: Path) -> bool:
        """A link counts if it leads elsewhere: not into the dataset, and not back above it."""
        target = path.resolve()
        is_around = target.is_relative_to(root) or root.is_relative_to(target)
        is_read = target in seen or (is_around and path.is_symlink())
        if not is_read:
            seen.add(target)
        return not is_read

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [n for n in sorted(folders) if n[0] != "." and is_new(Path(parent, n))]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
    return names
