"""One graph under one list of passes, and the variants of it that different calls need."""

from collections.abc import Sequence

from lorapass.compiler.executable import Executable, executable
from lorapass.notices import notice
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Pass, Program, Variant
from lorapass.passes.manager import READ_THE_VARIANT, Observer, run_passes
from lorapass.passes.padding.skip_dead_tokens import SOME_PADDING
from lorapass.runtime.eager.bound_weight import lazy_weight


class Compilation:
    """The passes run in their order, but pause before the first that depends on the call.

    Up to there they run once, and leave `shared`. The rest run on a copy of it for each `Variant`.
    """

    def __init__(self, program: Program, passes: Sequence[Pass], observe: Observer | None) -> None:
        self.pass_names = [each.name for each in passes]
        self._passes, self._observe = passes, observe
        varying = (at for at, name in enumerate(self.pass_names) if name in READ_THE_VARIANT)
        self._pause = next(varying, len(passes))
        run_passes(program, passes, observe, slice(self._pause))
        _leave_unlowered_weights_to_eager_code(program)
        self.shared = program

    def finished(self, variant: Variant) -> Program:
        """The graph after the last pass."""
        program = self.shared.copy()
        program.variant = variant
        run_passes(program, self._passes, self._observe, slice(self._pause, None))
        return program

    def function(self, variant: Variant) -> Executable:
        """The finished graph as a function, with a notice for each thing that a pass left alone."""
        program = self.finished(variant)
        announce_skips(program)
        return executable(program)


def announce_skips(program: Program) -> None:
    """Give a notice for each skip. Padding that is computed gets its own once a batch has some."""
    for skip in program.skipped:
        if skip.name != SOME_PADDING:
            notice(f"{skip.name}: {skip.reason}")


def _leave_unlowered_weights_to_eager_code(program: Program) -> None:
    """Without `lower-linears`, each weight meets its matmul as it does outside a graph."""
    for node in program.nodes:
        if op_name(node) == "site_weight":
            node.target = lazy_weight
