"""Decide for each call of a module whether Dynamo traces it, or it gets a stamp."""

import collections
import contextlib
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._dynamo.variables.builder import handle_traced_output
from torch._dynamo.variables.nn_module import record_nn_module_stack

from lorapass.capture.dynamo.stamping.calls import Arguments
from lorapass.capture.dynamo.stamping.conditions import NoTemplate
from lorapass.capture.dynamo.stamping.flatten import STAMP, Stamp, stamp
from lorapass.capture.dynamo.stamping.history import History
from lorapass.capture.dynamo.stamping.templates import Recording

logger = logging.getLogger("lorapass.stamping")

# Modules that all differ, as by reading their index, are not compared with each other without end.
_MOST_TEMPLATES = 8


class Stamper:
    """The templates of one trace."""

    def __init__(self, output: Any) -> None:
        self.history = History(output)
        self._recordings: dict[Any, list[Recording]] = collections.defaultdict(list)
        self._count = 0

    def call(
        self, trace: Callable[..., VariableTracker], callee: Any, tx: Any, args: Any, kwargs: Any
    ) -> VariableTracker:
        """The result of calling a module. `trace` is Dynamo's own way to get it."""
        history, module = self.history, callee.value
        arguments = self._arguments(callee, tx, args, kwargs)
        if arguments is None:
            return trace(callee, tx, args, kwargs)
        recordings = self._recordings[history.state(), type(module), arguments.key]
        for recording in list(recordings):
            with _explaining(module):
                if (module_ids := self._match(recording, recordings, module)) is not None:
                    return self._stamp(recording, module_ids, callee, tx, arguments)
        if len(recordings) >= _MOST_TEMPLATES:
            return trace(callee, tx, args, kwargs)
        recording = Recording(history, module, history.paths.of(callee.source), arguments)
        calls = dict(tx.num_calls)
        with _entered(callee, tx):
            stack = dict(tx.nn_module_stack)
        tx.num_calls.clear()
        tx.num_calls.update(calls)
        result = trace(callee, tx, args, kwargs)
        with _explaining(module):
            # The call may have shown that two sizes are equal, and so have changed the key.
            after = Arguments(history, args, kwargs)
            recording.finish(result, stack, after)
            self._recordings[history.state(), type(module), after.key].append(recording)
        return result

    def _arguments(self, callee: Any, tx: Any, args: Any, kwargs: Any) -> Arguments | None:
        """None for a call that can be neither a template nor a stamp."""
        if (
            callee.source is None
            or not tx.output.is_root_tracer()
            or tx.symbolic_torch_function_state.mode_stack
            or torch._C._are_functorch_transforms_active()
        ):
            return None
        self.history.state()
        with _explaining(callee.value):
            return Arguments(self.history, args, kwargs)
        return None

    def _match(
        self, recording: Recording, recordings: list[Recording], module: nn.Module
    ) -> dict[str, str] | None:
        try:
            if not recording.is_current:
                raise NoTemplate("its inputs or results were written to later")
            template = recording.template
        except NoTemplate:
            recordings.remove(recording)
            raise
        output = self.history.output
        try:
            matches = template.matches(module, output.local_scope, output.global_scope)
        except Exception:
            matches = False
        return recording.module_ids(module) if matches else None

    def _stamp(
        self,
        recording: Recording,
        module_ids: dict[str, str],
        callee: Any,
        tx: Any,
        arguments: Arguments,
    ) -> VariableTracker:
        template, tracer = recording.template, tx.output.current_tracer
        for setting in arguments.unread_settings:
            setting.realize()
        renewal = recording.renewal(arguments)
        inputs = [arguments.nodes[position] for position in template.arguments]
        with _entered(callee, tx):
            stack = dict(tx.nn_module_stack)
        self._count += 1
        last = next(reversed(tracer.input_name_to_proxy.values()), None)
        order = (last.node._sort_key if last is not None else (), self._count)
        root = self.history.paths.of(callee.source)
        node = tracer.create_node("call_function", stamp, (*inputs, *template.outside.values()), {})
        node.meta[STAMP] = Stamp(
            template, callee.value, callee.source, root, stack, module_ids, renewal, order
        )

        def output(index: int, result: fx.Node) -> VariableTracker:
            item = tracer.create_node("call_function", operator.getitem, (node, index), {})
            example = renewal(result.meta["example_value"])
            return handle_traced_output(example, tx, tracer.proxy(item), {}, None, TensorVariable)

        outputs = [output(*pair) for pair in enumerate(template.results)]
        return recording.build_result(arguments.inputs, iter(outputs))


def _entered(callee: Any, tx: Any) -> contextlib.AbstractContextManager[None]:
    """Put a module on Dynamo's module stack."""
    source = callee.get_nn_module_stack_source()
    return record_nn_module_stack(str(id(callee.value)), source, tx, callee.value)


@contextlib.contextmanager
def _explaining(module: nn.Module) -> Iterator[None]:
    """Log why a module gets no stamp, and go on."""
    try:
        yield
    except NoTemplate as reason:
        logger.debug("a %s is traced by itself: %s", type(module).__name__, reason)
