"""What the last passes need to know of a call, so that one traced graph can serve several kinds."""

from collections.abc import Set
from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """One way to run a graph. Passes read it as `program.variant`.

    Attributes:
        loss: Which of the graph's results a pipeline's stages compute. None for the first scalar.
        recomputed: Where `recompute="auto"` is short of memory: the names of the weights whose
            blocks run again in backward. The compiler changes this set before each call.
        scales_gradients: Whether nobody has scaled the loss, so that fp16 needs scales of its own.
    """

    loss: int | None = None
    recomputed: Set[str] | None = None
    scales_gradients: bool = False
