"""What must hold between the stages of a pipeline, after the cut and after each later pass."""

import itertools
from collections.abc import Sequence

from lorapass.errors import PassError
from lorapass.passes.ir.printer import format_node
from lorapass.passes.ir.program import Program
from lorapass.passes.pipeline_parallel.cut_stages import received_types, sent_types
from lorapass.passes.tensor_parallel.layouts import LayoutError, result_layouts
from lorapass.runtime.core.rules import Layout


def verify_stages(program: Program, after: str) -> None:
    """Raise a `PassError` unless the stages fit together, and the last has the whole loss."""
    if program.stages:
        _check_types(program, after)
        _check_layouts(program, after)


def _check_types(program: Program, after: str) -> None:
    """Each stage takes what the one before it returns."""
    for number, (sender, receiver) in enumerate(itertools.pairwise(program.stages)):
        sent, received = (
            [(each.shape, each.dtype, each.requires_grad) for each in types]
            for types in (sent_types(sender), received_types(receiver, program))
        )
        if sent != received:
            raise PassError(f"after {after}: stage {number} sends {sent}, not {received}")


def _check_layouts(program: Program, after: str) -> None:
    """Follow the values that are divided among tensor-parallel ranks from stage to stage."""
    whole_inputs = [Layout.WHOLE] * len(program.graph.find_nodes(op="placeholder"))
    sent: Sequence[Layout] = ()
    try:
        for stage in program.stages:
            sent = result_layouts(stage.graph, [*whole_inputs, *sent])
    except LayoutError as error:
        raise PassError(f"after {after}: {error}\n  {format_node(error.node)}") from None
    if any(layout != Layout.WHOLE for layout in sent):
        raise PassError(f"after {after}: each rank of the last stage has only a part of the loss")
