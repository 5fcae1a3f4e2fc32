"""How lorapass has Dynamo trace one frame. This relies on some torch versions' internals."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.output_graph import OutputGraph

from lorapass.capture.dynamo.loops import LoopFound, Loops, break_graph
from lorapass.capture.dynamo.patching import wrapped
from lorapass.capture.dynamo.shortcuts import without_overhead
from lorapass.capture.dynamo.single_row import RowProof
from lorapass.capture.dynamo.stamping.hooks import stamping


class FrameTracer:
    """A backend, by which Dynamo's frames of one `Traced` are known, and the way to trace them.

    `entry` is the outermost frame's code. `before_entry` is called before that is traced.
    """

    def __init__(
        self,
        backend: Callable[..., Any],
        entry: types.CodeType,
        whole: bool,
        before_entry: Callable[[], None],
    ) -> None:
        _take_over_frames()
        self._backend, self._before_entry = backend, before_entry
        # The code holds its traces, and they hold this.
        self._entry_id = id(entry)
        self._loops = Loops(whole)
        self._rows_matter = False

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return self._backend(module, inputs)

    def trace(self, compile_frame: Callable[[], Any], code: Any, local_scope: Any) -> Any:
        """What Dynamo's `compile_frame` gives, after as many attempts as it takes."""
        is_entry = id(code) == self._entry_id
        if is_entry:
            self._before_entry()
        while code not in self._loops.untraced:
            as_two = is_entry and not self._rows_matter and _has_one_row(local_scope)
            try:
                with without_overhead(), stamping(), self._loops.watching():
                    return _with_row_proof(compile_frame, as_two) if is_entry else compile_frame()
            except LoopFound:
                continue
            except Exception:
                if not as_two:
                    raise
                self._rows_matter = True
        break_graph(code, is_frame=True)


def _has_one_row(local_scope: Any) -> bool:
    values = (*local_scope["args"], *local_scope["kwargs"].values())
    return {len(value) for value in values if isinstance(value, Tensor) and value.ndim} == {1}


def _with_row_proof(compile_frame: Callable[[], Any], as_two: bool) -> Any:
    proof = RowProof(as_two)

    def end(original: Any, output: Any, tx: Any, reason: Any, **options: Any) -> Any:
        proof.conclude(output, is_whole=not reason.graph_break)
        return original(output, tx, reason, **options)

    with proof.watching(), wrapped(OutputGraph, "compile_subgraph", end):
        return compile_frame()


@functools.cache
def _take_over_frames() -> None:
    """Wrap Dynamo's `compile_frame` for good. It stays as it is for every other backend."""
    original = convert_frame.compile_frame

    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        tracer = getattr(innermost_backend(given["compiler_fn"]), "compiler_fn", None)
        run = functools.partial(original, *args, **kwargs)
        if isinstance(tracer, FrameTracer):
            return tracer.trace(run, given["code"], given["locals"])
        return run()

    convert_frame.compile_frame = compile_frame
