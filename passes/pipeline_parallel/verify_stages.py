"""What must hold between the stages of a pipeline, after the cut and after each later pass."""

import itertools

from lorapass.errors import PassError
from lorapass.passes.ir.program import Program
from lorapass.passes.pipeline_parallel.cut_stages import received_types, sent_types


def verify_stages(program: Program, after: str) -> None:
    """Each stage takes what the one before it returns."""
    for number, (sender, receiver) in enumerate(itertools.pairwise(program.stages)):
        sent, received = (
            [(each.shape, each.dtype, each.requires_grad) for each in types]
            for types in (sent_types(sender), received_types(receiver, program))
        )
        if sent != received:
            raise PassError(f"after {after}: stage {number} sends {sent}, not {received}")
