"""Chooses the files of one subset and split of a dataset, from its metadata or its file names."""

import fnmatch
import json
import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from lorapass.data import formats
from lorapass.data.fields import listed
from lorapass.data.formats.streams import format_suffix
from lorapass.data.options import DataOptions
from lorapass.data.places import count_of
from lorapass.errors import DataError, did_you_mean
from lorapass.notices import notice

_ROW_SUFFIXES = formats.JSON_SUFFIXES + formats.TABLE_SUFFIXES + formats.COLUMNAR_SUFFIXES
DATA_SUFFIXES = _ROW_SUFFIXES + formats.TEXT_SUFFIXES

_NOT_DATA = re.compile(
    r"(.*/)?(\..*|(readme|licen[cs]e|requirements)(\.\w+)?|dataset_(infos?|dict)\.json)", re.I
)
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}[^/]*")
_CARD_HEADER = re.compile(r"---\s*\n(.*?)\n---", re.S)

Fetch = Callable[[str], Path]
Splits = dict[str, list[str]]


def choose_files(source: str, names: list[str], fetch: Fetch, options: DataOptions) -> list[str]:
    """Some of `names`, the dataset's relative paths. `fetch` gives a file that must be read."""
    names = sorted(names)
    try:
        splits = _saved_splits(names, fetch) or _card_splits(source, names, fetch, options)
    except DataError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{source}: the dataset's metadata cannot be read: {error!r}") from None
    splits = splits or _named_splits(_subset_files(source, names, options))
    split = _choose_split(source, splits, options)
    files = splits[split]
    if not files:
        raise DataError(f"{source}: the files of the split {split!r} are missing")
    if len({format_suffix(name) for name in files}) > 1:
        raise DataError(
            f"{source} is ambiguous: {listed(files)} are in several formats, and may hold the same "
            "rows. Name one file"
        )
    notice(f"{source}: reading the split {split!r}, {count_of(len(files), 'file')} {listed(files)}")
    return files


def _saved_splits(names: list[str], fetch: Fetch) -> Splits:
    """As `save_to_disk` wrote them. Its folders may also hold cached rows, which are not data."""

    def files(folder: str) -> list[str]:
        state = json.loads(fetch(posixpath.join(folder, "state.json")).read_bytes())
        stated = [posixpath.join(folder, file["filename"]) for file in state["_data_files"]]
        return stated if set(stated) <= set(names) else []

    if "dataset_dict.json" in names:
        splits = json.loads(fetch("dataset_dict.json").read_bytes())["splits"]
        return {split: files(split) for split in splits}
    return {"train": files("")} if {"state.json", "dataset_info.json"} <= set(names) else {}


def _card_splits(source: str, names: list[str], fetch: Fetch, options: DataOptions) -> Splits:
    """As the `configs` in the header of README.md list them."""
    configs = _card_configs(source, fetch("README.md")) if "README.md" in names else {}
    if not configs:
        return {}
    defaults = [name for name, each in configs.items() if each.get("default") or name == "default"]
    config = configs[_choose_subset(source, configs, options.subset or next(iter(defaults), None))]
    stated = config.get("data_files") or "*"
    entries: list[Any] = stated if isinstance(stated, list) else [stated]

    def matching(patterns: str | list[str]) -> list[str]:
        folder = config.get("data_dir", "")
        globs = [
            posixpath.normpath(posixpath.join(folder, pattern)).replace("**/", "*")
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        ]
        return [n for n in _data(names) if any(fnmatch.fnmatchcase(n, glob) for glob in globs)]

    if isinstance(entries[0], dict):
        return {str(entry["split"]): matching(entry["path"]) for entry in entries}
    return {"train": matching(entries)} if "data_files" in config else _named_splits(matching("*"))


def _card_configs(source: str, card: Path) -> dict[str, dict[str, Any]]:
    import yaml

    header = _CARD_HEADER.match(card.read_text("utf-8-sig", "replace"))
    try:
        metadata = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{source}: the header of README.md is not valid YAML: {cause}") from None
    configs = metadata.get("configs") or [] if isinstance(metadata, dict) else []
    return {str(each["config_name"]): each for each in configs if isinstance(each, dict)}


def _data(names: list[str]) -> list[str]:
    """The files of rows or, if there is none, those of plain text."""
    candidates = [name for name in names if not _NOT_DATA.fullmatch(name)]
    rows = [name for name in candidates if format_suffix(name) in _ROW_SUFFIXES]
    return rows or [name for name in candidates if format_suffix(name) in DATA_SUFFIXES]


def _subset_files(source: str, names: list[str], options: DataOptions) -> list[str]:
    """Without metadata, folders that each have splits of their own are subsets."""
    files = _data(names)
    if not files:
        script = (
            ". Its loading script is never run" if any(n.endswith(".py") for n in names) else ""
        )
        raise DataError(f"{source} has no data files, such as .jsonl, .csv or .parquet{script}")
    folders = {name.partition("/")[0] for name in files if "/" in name and _split_of(name)}
    subsets = sorted(folder for folder in folders if not _split_of(folder))
    if len(subsets) < 2 and not options.subset:
        return files
    subset = _choose_subset(source, subsets, options.subset)
    return [name for name in files if name.startswith(f"{subset}/")]


def _named_splits(files: list[str]) -> Splits:
    splits: Splits = {}
    for name in files:
        if split := _split_of(name):
            splits.setdefault(split, []).append(name)
    # Beside a named test file, the unnamed files are what is trained on.
    unnamed = [name for name in files if not _split_of(name)]
    return {"train": unnamed, **splits} if unnamed else splits


def _split_of(name: str) -> str | None:
    if (shard := _SHARD.fullmatch(name)) and any(word in shard[1] for word in ("train", "test")):
        return shard[1]
    for part in reversed(name.lower().split("/")):
        words = set(re.findall("[a-z]+", part))
        for split, spellings in reversed(_SPLIT_WORDS.items()):
            if words.intersection(spellings):
                return split
    return None


def _choose_subset(source: str, subsets: Collection[str], asked: str | None) -> str:
    if asked is None and len(subsets) > 1:
        raise DataError(f"{source} has the subsets {listed(subsets)}: choose one with --subset")
    return _existing(source, "--subset", asked or next(iter(subsets)), subsets)


def _choose_split(source: str, splits: Splits, options: DataOptions) -> str:
    flag = "--eval-split" if options.held_out else "--split"
    if asked := options.eval_split if options.held_out else options.split:
        return _existing(source, flag, asked, splits)
    usual = _SPLIT_WORDS["validation"] + _SPLIT_WORDS["test"] if options.held_out else ("train",)
    if chosen := next((split for split in usual if split in splits), None):
        return chosen
    if len(splits) != 1:
        raise DataError(f"{source} has the splits {listed(splits)}: choose one with {flag}")
    return next(iter(splits))


def _existing(source: str, flag: str, name: str, valid: Collection[str]) -> str:
    if name not in valid:
        raise DataError(
            f"{flag} {name} is not among those of {source}: {listed(valid)}."
            + did_you_mean(name, valid)
        )
    return name
