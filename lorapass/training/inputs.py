"""What a run reads before the weights: its rows, and what identifies its model."""

import dataclasses
import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorapass.data.examples import Examples, load_examples
from lorapass.data.options import DataOptions
from lorapass.data.rows import check_rows
from lorapass.data.sources import is_pipe
from lorapass.errors import DataError
from lorapass.training.settings import TrainingSettings
from lorapass.version import version


@dataclass(frozen=True)
class Inputs:
    examples: Examples
    held_out: Examples | None
    record: dict[str, Any]  # of the settings and the data
    repository: Any

    @functools.cached_property
    def full_record(self) -> dict[str, Any]:
        """What training.json holds. This fetches the weights, so it waits until they are needed."""
        from lorapass.training.model_fingerprint import model_fingerprint

        return {**self.record, "model_fingerprint": model_fingerprint(self.repository)}


def check_data(settings: TrainingSettings, readers: int) -> None:
    """Needs neither torch nor transformers, which take seconds to import."""
    for path, options in _sources(settings):
        if readers > 1 and is_pipe(path):
            raise DataError(f"{path} is a pipe, but each of {readers} ranks reads it: name a file")
        check_rows(path, options)


def read_inputs(settings: TrainingSettings) -> Inputs:
    from lorapass.pretrained import Pretrained
    from lorapass.pretrained.repository import find_repository

    repository = find_repository(settings.model)
    pretrained = Pretrained(repository)
    tokenizer = pretrained.tokenizer()
    examples, *others = [
        load_examples(path, tokenizer, pretrained.config, settings.max_length, options)
        for path, options in _sources(settings)
    ]
    held_out = others[0] if others else None
    flags = dataclasses.asdict(settings)
    data_flags = flags.pop("data_options")
    del data_flags["held_out"]
    record = {
        "lorapass_version": version(),
        **flags,
        **data_flags,
        "steps": settings.total_steps(len(examples)),
        "max_length": examples.max_length,
        "rows": len(examples),
        "truncated_rows": examples.truncated_rows,
        "skipped_rows": examples.skipped_rows,
        "data_fingerprint": examples.fingerprint,
        "eval_data_fingerprint": None if held_out is None else held_out.fingerprint,
        "model_revision": repository.revision,
    }
    return Inputs(examples, held_out, json.loads(json.dumps(record, default=os.fspath)), repository)


def _sources(settings: TrainingSettings) -> list[tuple[Path, DataOptions]]:
    sources = [(settings.data, settings.data_options)]
    if settings.eval_data is not None:
        sources.append((settings.eval_data, settings.data_options.for_evaluation()))
    return sources
