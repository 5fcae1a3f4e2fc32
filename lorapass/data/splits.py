"""Chooses the files of one subset and split of a dataset. `datasets` says which is in which."""

import json
import posixpath
import re
import tempfile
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
    r"/.*|(.*/)?(\..*|(readme|licen[cs]e|requirements|changelog)(\.\w+)?"
    r"|(dataset_(infos?|dict)|config|metadata|manifest|stats)\.json)",
    re.I,
)
_TRAIN_FILE = re.compile(r"(?:([^/]+)/)?(?:.*/)?train[-._/\d].*")
_HELD_OUT = ("validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation")
_PLAINLY_HELD_OUT = re.compile(r"(^|/)(test|validation|valid|val)([-_]?\d[^/]*)?[./]", re.I)
_UNNAMED = ""

Fetch = Callable[[str], Path]
Splits = dict[str, list[str]]


def choose_files(source: str, names: list[str], fetch: Fetch, options: DataOptions) -> list[str]:
    """Some of `names`, the dataset's relative paths. `fetch` gives a file that must be read."""
    data = sorted(n for n in names if format_suffix(n) in DATA_SUFFIXES)
    data = [name for name in data if not _NOT_DATA.fullmatch(name)]
    try:
        splits = _saved_splits(names, fetch)
        if not splits and "README.md" in names:
            splits = _card_splits(source, data, fetch("README.md"), options)
        if not splits and not data:
            script = ". Its loading script is never run" * any(n.endswith(".py") for n in names)
            raise DataError(f"{source} has no data files, such as .jsonl, .csv or .parquet{script}")
        splits = splits or _named_splits(source, _subset_files(source, data, options), options)
    except DataError:
        raise
    except Exception as error:  # Metadata can be wrong in any way.
        raise DataError(f"{source}: the dataset's metadata cannot be read: {error!r}") from None
    split = _choose_split(source, splits, options)
    if not (files := splits[split]):
        raise DataError(f"{source}: the files of the split {split!r} are missing")
    _refuse_copies(source, files)
    others = sorted({name for name in names if "/." not in f"/{name}"}.difference(files))
    notice(
        f"{source}: reading the split {split!r}, {count_of(len(files), 'file')} {listed(files)}"
        + (f"; not {listed(others)}" if others else "")
    )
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


def _card_splits(source: str, names: list[str], card: Path, options: DataOptions) -> Splits:
    """As the `configs` in the header of README.md list them."""
    from huggingface_hub import metadata_load

    stated = (metadata_load(card) or {}).get("configs") or []
    configs = {str(each["config_name"]): each for each in stated if isinstance(each, dict)}
    if not configs:
        return {}
    defaults = (name for name, each in configs.items() if each.get("default") or name == "default")
    config = configs[_choose(source, "--subset", configs, options.subset or next(defaults, None))]
    folder = posixpath.normpath(config.get("data_dir", "."))
    inside = {posixpath.relpath(n, folder): n for n in names if Path(n).is_relative_to(folder)}
    if "data_files" in config:
        return _resolve(inside, config["data_files"])
    return _named_splits(source, list(inside.values()), options)


def _subset_files(source: str, names: list[str], options: DataOptions) -> list[str]:
    """Without metadata, folders that each have a train split of their own are subsets."""
    subsets = sorted({match[1] for match in map(_TRAIN_FILE.fullmatch, names) if match} - {None})
    if len(subsets) < 2 and not options.subset:
        return names
    subset = _choose(source, "--subset", subsets, options.subset)
    return [name for name in names if name.startswith(f"{subset}/")]


def _named_splits(source: str, names: list[str], options: DataOptions) -> Splits:
    """As words in the paths say. Whatever is not held out by its name is for training."""
    splits: Splits = {}
    while names:  # `datasets` stops at the first kind of name that it finds, so it is asked again.
        found = _resolve({name.lower(): name for name in names}, None) or {_UNNAMED: names}
        for split, files in reversed(found.items()):
            splits.setdefault(split, []).extend(sorted(set(files).intersection(names)))
            names = sorted(set(names).difference(files))
    unnamed, training = splits.pop(_UNNAMED, []), splits.pop("train", [])
    if any(_TRAIN_FILE.fullmatch(n) and format_suffix(n) in _ROW_SUFFIXES for n in training):
        # Documents beside train.jsonl are notes on it.
        unnamed = [name for name in unnamed if format_suffix(name) in _ROW_SUFFIXES]
    for files in splits.values():
        for name in [name for name in files if not _is_held_out(name, training, unnamed)]:
            if format_suffix(name) in formats.TEXT_SUFFIXES:  # a document, as drug_testing.txt
                files.remove(name)
                unnamed.append(name)
            elif unnamed and not (options.split or options.held_out):
                raise DataError(
                    f"{source}: it is ambiguous whether {name!r} is held out. If so, give "
                    "--split train; if not, rename it, or give each file as --data"
                )
    training = training if options.split and training else sorted(training + unnamed)
    return {split: files for split, files in {"train": training, **splits}.items() if files}


def _is_held_out(name: str, training: list[str], unnamed: list[str]) -> bool:
    """Whether a word such as `test` in its path surely names a split.

    It does where it stands alone, or where a training file has the same name otherwise.
    """
    if _PLAINLY_HELD_OUT.search(name):
        return True
    if format_suffix(name) in formats.TEXT_SUFFIXES:
        twins = [other for other in training if "train" in _words(other)]
    elif not set(_HELD_OUT).isdisjoint(re.split(r"[/.]", name.lower())):
        return True
    else:
        twins = training + unnamed
    topic = _words(name).difference(_HELD_OUT)
    return any(_words(other) - {"train", "training"} == topic for other in twins)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _resolve(names: dict[str, str], stated: Any) -> Splits:
    """The files by split, for `stated` patterns or else the usual ones; nothing if none is named.

    `datasets` looks at a folder, so it is shown one of empty files: nothing need be downloaded.
    """
    from datasets import data_files

    def matching(pattern: str) -> list[str]:
        try:
            paths = data_files.resolve_pattern(posixpath.normpath(pattern), folder)
        except FileNotFoundError:
            return []
        return [names[posixpath.relpath(path, folder)] for path in paths]

    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).touch()
        patterns = data_files.sanitize_patterns(stated or data_files.get_data_patterns(folder))
        if not stated and patterns == {"train": ["**"]}:
            return {}
        return {
            split: sorted({name for pattern in each for name in matching(pattern)})
            for split, each in patterns.items()
        }


def _refuse_copies(source: str, files: list[str]) -> None:
    suffixes = set(map(format_suffix, files))
    stems = {name.lower().rpartition(format_suffix(name))[0] for name in files}
    kinds = (formats.JSON_SUFFIXES + formats.TABLE_SUFFIXES, formats.TEXT_SUFFIXES)
    are_akin = any(suffixes.issubset(kind) for kind in kinds)
    if len(suffixes) > 1 and (len(stems) < len(files) or not are_akin):
        raise DataError(
            f"{source} is ambiguous: {listed(files)} are in several formats, and may hold the same "
            "rows or notes on them. Give each file that is meant as --data"
        )


def _choose_split(source: str, splits: Splits, options: DataOptions) -> str:
    usual = next((s for s in (_HELD_OUT if options.held_out else ["train"]) if s in splits), None)
    if options.held_out:
        return _choose(source, "--eval-split", splits, options.eval_split or usual)
    return _choose(source, "--split", splits, options.split or usual)


def _choose(source: str, flag: str, valid: Collection[str], name: str | None) -> str:
    if name is None and len(valid) != 1:
        raise DataError(f"{source} has {listed(valid)}: choose one with {flag}")
    if (name := name or next(iter(valid))) not in valid:
        raise DataError(
            f"{flag} {name} is not among those of {source}: {listed(valid)}."
            + did_you_mean(name, valid)
        )
    return name
