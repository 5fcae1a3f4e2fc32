"""`inspect`: run the compiler on a weightless copy of a model, and compute nothing."""

import os

from torch import nn

from lorapass.analysis.evaluator import (
    DEFAULT_BATCH_SHAPE,
    PeftEvaluator,
    PlanEvaluator,
    checked_shape,
)
from lorapass.analysis.outlook import Outlook
from lorapass.analysis.peft_model import is_peft_model
from lorapass.analysis.report import Report
from lorapass.capture.example_inputs import Example
from lorapass.config.plan import Plan
from lorapass.costs.estimate import microbatch_rows
from lorapass.costs.free_memory import parse_size
from lorapass.costs.hardware import Hardware
from lorapass.notices import own_notices
from lorapass.passes.manager import PassSelector
from lorapass.utils.revisions import at_revision

# A model with no more layers than this is quick enough to trace whole.
_FEW_LAYERS = 6


@own_notices()
def inspect(
    model_or_name: nn.Module | str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    revision: str | None = None,
    example: Example | None = None,
    images: bool | None = None,
    batch_shape: tuple[int, int] = DEFAULT_BATCH_SHAPE,
    data_shape: tuple[int, int] | None = None,
    hardware: Hardware | None = None,
    memory: int | str | None = None,
    every_layer: bool = False,
    passes: PassSelector | None = None,
) -> Report:
    """What `plan` does to a model, and what a step costs. It changes nothing and needs no weights.

    Args:
        model_or_name: A module, a Hugging Face name, or a folder with a `config.json`. For a PEFT
            model, the report shows what `torch.compile(model, backend="lorapass")` does.
        plan: By default `Plan()`, or the one that the model was transformed with.
        revision: A branch, tag or commit of a model on the Hub.
        example: The arguments of one small call, where lorapass cannot guess them.
        images: For a name, as for `load`: True counts the tower that rows with images need, and
            False leaves the adapters off one that text never reaches.
        batch_shape: The rows and tokens of the batch that is costed.
        data_shape: The rows of all the data and their mean length, for the time of an epoch.
        hardware: The machine to compile and estimate for. By default this one.
        memory: What `recompute="auto"` may use on each rank, such as `"24GiB"`. By default a named
            GPU's, or else any amount.
        every_layer: Whether to trace the layers that repeat an earlier one too.
        passes: A function from the standard list of passes to the list to run. By default the one
            that the model was transformed with.

    Example:
        report = lorapass.inspect(model, Plan(tp=2), hardware=Hardware(gpu="h100"))
        print(report)
        print(report.graph_diff("fuse-loss"))
    """
    model_or_name, batch_shape = at_revision(model_or_name, revision), checked_shape(batch_shape)
    data_shape = None if data_shape is None else checked_shape(data_shape, "data_shape")
    limit = None if memory is None else parse_size(memory)
    few_layers = None if every_layer else _FEW_LAYERS
    evaluator = (PeftEvaluator if is_peft_model(model_or_name) else PlanEvaluator)(
        model_or_name, plan, example, hardware, few_layers, passes, images=images
    )
    plan = evaluator.plan
    estimate = evaluator.estimate(plan, batch_shape, limit)
    outlook = Outlook.of(evaluator, estimate, batch_shape, data_shape)
    decisions, dry_compilation = evaluator.decisions(plan), evaluator.dry_compilation(plan)
    rows, tokens = dry_compilation.costed_shape(batch_shape)
    dry_compilation.record_sizes(microbatch_rows(rows, plan, 0)[0], tokens)
    return Report(
        evaluator.name,
        evaluator.describe_target(dry_compilation.target),
        decisions,
        list(dict.fromkeys([*decisions.skipped, *dry_compilation.skipped])),
        dry_compilation.fused,
        dry_compilation.graphs,
        (rows, tokens),
        estimate.collectives,
        estimate,
        outlook,
        dry_compilation.repeats,
        dry_compilation.has_tokens,
    )
