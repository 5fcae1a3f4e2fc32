"""The size of the data that `inspect --data` names, as training would read it."""

import math
from pathlib import Path
from typing import Any

from lorapass.config.plan import Plan
from lorapass.data.options import DataOptions
from lorapass.data.row_kinds import RowKind
from lorapass.data.rows import kind_of
from lorapass.errors import DataError
from lorapass.notices import notice
from lorapass.training.inputs import check_data, read_inputs
from lorapass.training.objective_settings import objectives_for
from lorapass.training.settings import TrainingSettings


def shapes_of_data(
    model: str,
    data: tuple[Path, ...],
    options: DataOptions,
    plan: Plan,
    batch_size: int,
    max_length: int | None,
) -> dict[str, Any]:
    """For `inspect`: a batch of the longest rows, all rows, and whether they have images."""
    if (kind := kind_of(data, options)) is RowKind.PROMPTS:
        raise DataError(
            f"{data[0]} holds prompts, but no answers, so the length of its rows is unknown. If "
            "those have an unusual name, give it as --completion-column"
        )
    if kind is not RowKind.ANSWERS:
        notice(f"the rows are {kind}: a reference model's forward pass would add to these times")
    objective = objectives_for(kind)[0]
    settings = TrainingSettings(
        model, data, max_length=max_length, data_options=options, objective=objective
    )
    check_data(settings, 1)
    inputs = read_inputs(settings)
    examples = inputs.examples

    from lorapass.training.checks.memory import longest_tokens

    rows = min(batch_size, examples.count) * examples.rows_per_example
    return {
        "batch_shape": (rows, math.ceil(longest_tokens(examples, rows, plan))),
        "data_shape": (len(examples), round(len(examples.tokens) / len(examples))),
        "images": inputs.processor is not None,
    }
