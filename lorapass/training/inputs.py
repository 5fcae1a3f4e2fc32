"""What a run reads before the weights: its rows, and what identifies its model."""

import dataclasses
import functools
import json
import os
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from lorapass.data.examples import Examples, load_examples
from lorapass.data.holdout import hold_out, row_numbers
from lorapass.data.named_columns import options_fitted_to
from lorapass.data.options import DataOptions
from lorapass.data.prompts import load_prompts
from lorapass.data.readers.pipes import is_pipe
from lorapass.data.row_kinds import RowKind
from lorapass.data.rows import check_rows, has_held_out_split, has_images
from lorapass.data.sources import Sources, data_files, paths_of
from lorapass.errors import DataError
from lorapass.notices import notice
from lorapass.training.checkpoint.checkpoints import Checkpoint
from lorapass.training.settings import TrainingSettings
from lorapass.utils.image_settings import parse_image_settings
from lorapass.version import version


@dataclass(frozen=True)
class RunInputs:
    """A run's tokenized rows, its model's files and tokenizer, and the record of them all."""

    examples: Examples
    held_out: Examples | None
    record: dict[str, Any]  # of the settings and the data
    repository: Any
    tokenizer: Any
    configs: tuple[Any, Any]  # the model's, and that for generating
    processor: Any = None  # if the rows have images
    held_out_rows: list[dict[str, Any]] | None = None  # of --eval-fraction

    @functools.cached_property
    def full_record(self) -> dict[str, Any]:
        """What training.json holds. This fetches the weights, so it waits until they are needed."""
        from lorapass.training.checkpoint.model_fingerprint import model_fingerprint

        return {**self.record, "model_fingerprint": model_fingerprint(self.repository)}

    def images_for(self, checkpoint: Checkpoint | None) -> bool | None:
        """`load`'s `images`. A resumed run that has adapted a tower on text alone goes on so."""
        from lorapass.capture.towers import tower_paths
        from lorapass.peft_format.files import WEIGHTS_FILE, parse_weights
        from lorapass.pretrained import Pretrained

        if self.processor is not None or checkpoint is None:
            return self.processor is not None
        pretrained = Pretrained(self.repository)
        towers = tower_paths(pretrained.skeleton()) if pretrained.config.sub_configs else []
        weights = checkpoint.files[WEIGHTS_FILE], checkpoint.path / WEIGHTS_FILE
        keys = parse_weights(*weights)[0] if towers else {}
        return None if any(f".{tower}." in key for tower in towers for key in keys) else False


def check_data(settings: TrainingSettings, readers: int) -> None:
    """Refuse broken data without torch or transformers, which take seconds to import."""
    for sources, options in _sources(settings):
        for pipe in filter(is_pipe, paths_of(sources) if readers > 1 else ()):
            raise DataError(f"{pipe} is a pipe, but each of {readers} ranks reads it: name a file")
        check_rows(sources, options)
    _evaluates_on_training_data(settings)
    if settings.eval_fraction is not None:
        hold_out(settings.data, settings.data_options, settings.eval_fraction, settings.seed)


def rows_have_images(settings: TrainingSettings) -> bool:
    return any(has_images(*each) for each in _sources(settings))


def read_inputs(settings: TrainingSettings) -> RunInputs:
    """Open the model's config and tokenizer, and tokenize the data. No weights are fetched."""
    from lorapass.adapters.folders import tokenizer_folder, tokenizer_of
    from lorapass.pretrained import Pretrained
    from lorapass.pretrained.config import read_generation_config
    from lorapass.pretrained.processor import open_processor, reads_images
    from lorapass.pretrained.repository import find_repository

    repository = find_repository(settings.model)
    pretrained = Pretrained(repository)
    tokenizer = tokenizer_of(pretrained, settings.adapter)
    if tokenizer_folder(settings.adapter):
        # Loading grows the embedding for the adapter's added tokens.
        config = pretrained.config.get_text_config()
        config.vocab_size = max(config.vocab_size, len(tokenizer))
    is_shown = reads_images(pretrained) and rows_have_images(settings)
    processor = open_processor(pretrained, tokenizer, settings.image_settings) if is_shown else None
    if parse_image_settings(settings.image_settings) and not is_shown:
        notice("no row has an image, so --image-settings changes nothing in this run")
    configs = pretrained.config, read_generation_config(repository)
    load = functools.partial(
        load_prompts if settings.data_options.kind is RowKind.PROMPTS else load_examples,
        tokenizer=processor or tokenizer,
        config=configs[0],
        max_length=settings.max_length,
        generation_config=configs[1],
    )
    day = settings.data_options.template_date or date.today().isoformat()
    options = dataclasses.replace(settings.data_options, template_date=day)
    if settings.eval_fraction is None:
        examples, held_out, numbers = load(settings.data, options=options), None, None
    else:
        trained, held = hold_out(settings.data, options, settings.eval_fraction, settings.seed)
        examples = load(trained, options=options)
        held_out = load(held, options=options, unlike=examples)
        held_out = dataclasses.replace(held_out, source=f"held out of {examples.source}")
        numbers = row_numbers(held, options)
    is_training_data = _evaluates_on_training_data(settings)
    if settings.eval_data is not None:
        unlike = None if is_training_data else examples
        own_options = options_fitted_to(settings.eval_data, options.for_evaluation())
        held_out = load(settings.eval_data, options=own_options, unlike=unlike)
    flags = dataclasses.asdict(settings)
    data_flags = flags.pop("data_options")
    del data_flags["held_out"], data_flags["kind"]
    record = {
        "lorapass_version": version(),
        **flags,
        **data_flags,
        "reward": settings.reward and [Path(flag).name for flag in settings.reward],
        "steps": settings.total_steps(examples.count),
        "max_length": examples.max_length,
        "template_date": examples.template_date,
        "rows": examples.count,
        "reads_images": is_shown,
        "truncated_rows": examples.truncated_rows,
        "skipped_rows": examples.skipped_rows,
        "data_fingerprint": examples.fingerprint,
        "eval_data_fingerprint": None if held_out is None else held_out.fingerprint,
        "eval_is_training_data": is_training_data,
        "model": repository.name,
        "model_revision": repository.revision,
    }
    record = json.loads(json.dumps(record, default=os.fspath))
    return RunInputs(examples, held_out, record, repository, tokenizer, configs, processor, numbers)


def _evaluates_on_training_data(settings: TrainingSettings) -> bool:
    """Whether the user asks to evaluate on training files. Reaching them unasked is refused."""
    if settings.eval_data is None:
        return False
    trained, evaluated = (
        {file.resolve(): file for path in paths_of(sources) for file in data_files(path, options)}
        for sources, options in _sources(settings)
    )
    named = {path.resolve() for path in paths_of(settings.data)}
    is_asked = settings.data_options.eval_split is not None or evaluated.keys() <= named
    in_both = trained.keys() & evaluated.keys()
    shared = {key for key in in_both if not has_held_out_split(trained[key], settings.data_options)}
    if shared and not is_asked:
        raise DataError(
            f"--eval-data would read {min(shared)}, which --data trains on, so nothing is held "
            "out. Give other rows or, to measure the loss on training rows, --eval-split train"
        )
    return bool(shared) or settings.data_options.eval_split == "train"


def _sources(settings: TrainingSettings) -> list[tuple[Sources, DataOptions]]:
    sources: list[tuple[Sources, DataOptions]] = [(settings.data, settings.data_options)]
    if settings.eval_data is not None:
        options = options_fitted_to(settings.eval_data, settings.data_options.for_evaluation())
        sources.append((settings.eval_data, options))
    return sources
