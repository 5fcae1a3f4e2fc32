"""A model's calls as compiled graphs: trace them, keep the traces, and tell when there is none."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from lorapass.bind.bind import weight_names
from lorapass.bind.devices import move_stubs
from lorapass.capture import transformers_calls
from lorapass.capture.dynamo import MAX_TRACES, Traced, TraceError, refusing_breaks
from lorapass.compiler.compile import Rewriter
from lorapass.compiler.stage_runner import RecordedCall
from lorapass.decide.decisions import Decisions
from lorapass.errors import PlanError
from lorapass.execution.image_calls import ImageCalls, with_pixels
from lorapass.execution.process_settings import apply_process_settings
from lorapass.execution.scoring import Scoring
from lorapass.notices import notice
from lorapass.utils.loss_output import loss_or_output

_WHY_NO_GRAPH = f"Dynamo is switched off, skipped the model, or has traced it {MAX_TRACES} times"
_COST = (
    "It runs op by op, which is slower, and takes more memory since the loss is not fused and "
    "nothing is recomputed"
)


class TracedCalls:
    """The traces of one model. `forward_of` gives a module's untraced `forward` by its path."""

    def __init__(
        self,
        model: nn.Module,
        decisions: Decisions,
        forward_of: Callable[[str], Callable[..., Any]],
    ) -> None:
        self.rewriter = Rewriter(decisions)
        self._model, self._decisions, self._forward_of = model, decisions, forward_of
        self._traces: dict[Hashable, Traced] = {}
        self._images = ImageCalls(model, self.rewriter)

    def prepare(self, device: torch.device, user_compiles: bool = False) -> None:
        """Make the process and the model ready for a trace."""
        apply_process_settings(device, user_compiles)
        move_stubs(self._model, device)
        self.rewriter.names = weight_names(self._model, self._decisions)

    def call(
        self,
        path: str,
        args: Any,
        kwargs: Any,
        loss_alone: bool = False,
        scoring: Scoring | None = None,
    ) -> Any:
        """Call the module at `path` through its graph, or with a notice as it is.

        A graph that returns the `loss_alone` needs only the tokens that the loss depends on. So
        does one that returns what `scoring` asks for.
        """
        graphs_run = self.rewriter.graphs_run
        try:
            result = self._call_traced(path, args, kwargs, loss_alone, scoring)
        except TraceError as error:
            reason = str(error)
        else:
            if self.rewriter.graphs_run == graphs_run:
                notice(f"this call ran no rewritten graph ({_WHY_NO_GRAPH}). {_COST}")
            return result
        # If the call itself is wrong, this raises the model's own error.
        result = self.untraced(path, scoring)(*args, **kwargs)
        notice(f"Dynamo cannot trace this call ({reason}). {_COST}")
        return result

    def call_as_one_graph(
        self, path: str, args: Any, kwargs: Any, loss_alone: bool, scoring: Scoring | None
    ) -> Any:
        """As `call`, if gradients pass through one graph. Else a `TraceError`, before it runs."""
        return self._call_traced(path, args, kwargs, loss_alone, scoring, is_one_graph=True)

    def untraced(self, path: str, scoring: Scoring | None) -> Callable[..., Any]:
        """The function that a call runs, or traces."""
        forward = self._forward_of(path)
        return forward if scoring is None else scoring.around(forward)

    def record(self, batch: Mapping[str, Any], scoring: Scoring | None) -> tuple[RecordedCall, Any]:
        """Under a pipeline: the graph that a batch runs, and an output of stand-ins."""
        kwargs = with_pixels(self._model, self._decisions.plan, batch)
        self.rewriter.recorded.clear()
        try:
            output = self._call_traced("", (), kwargs, scoring is None, scoring)
        except TraceError as error:
            raise PlanError(f"pp needs the model as one graph, but Dynamo says: {error}") from None
        if len(self.rewriter.recorded) != 1:
            raise PlanError(f"pp needs a traced graph, but {_WHY_NO_GRAPH}")
        return self.rewriter.recorded.pop(), output

    def _call_traced(
        self,
        path: str,
        args: Any,
        kwargs: Any,
        loss_alone: bool,
        scoring: Scoring | None,
        is_one_graph: bool = False,
    ) -> Any:
        model, breaks = self._model, refusing_breaks if is_one_graph else contextlib.nullcontext
        transformers_calls.adopt_checkpointing(model)
        transformers_calls.prepare_router_outputs(model, kwargs)
        transformers_calls.prepare_hidden_states(model, kwargs)
        transformers_calls.settle_problem_type(model, kwargs)
        kwargs = kwargs | transformers_calls.training_defaults(model.get_submodule(path), kwargs)
        # A caller who sees the whole output may want what the towers gave.
        is_unseen = (loss_alone or scoring is not None) and self._decisions.plan.pp == 1
        if is_unseen and self._images.takes(args, kwargs):
            if is_one_graph and self._images.trains_a_tower:
                raise TraceError("a trained tower has a graph of its own")
            traced = self._traced(path, loss_alone, scoring, is_one_graph, from_decoder=True)
            # By itself, a tower would fill the memory and leave none for the decoder.
            with self.rewriter.budget.shared_by(2 if self._images.trains_a_tower else 1):
                rest = self._images.up_to_decoder(self.untraced(path, scoring), kwargs)
                if rest is not None:
                    with self._images.resuming(), breaks():
                        return traced(**rest)
        with breaks():
            return self._traced(path, loss_alone, scoring, is_one_graph)(*args, **kwargs)

    def _traced(
        self,
        path: str,
        loss_alone: bool,
        scoring: Scoring | None,
        is_one_graph: bool,
        from_decoder: bool = False,
    ) -> Traced:
        if (key := (path, loss_alone, scoring, is_one_graph, from_decoder)) not in self._traces:
            self.prepare(next(self._model.parameters()).device)
            function, is_staged = self.untraced(path, scoring), self._decisions.plan.pp > 1
            function = self._images.from_decoder(function) if from_decoder else function
            function = _never_untraced(function) if is_one_graph else function
            keep = loss_or_output if loss_alone else None
            self._traces[key] = Traced(function, self.rewriter, is_staged, keep)
        return self._traces[key]


def _never_untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise TraceError(_WHY_NO_GRAPH)
        return function(*args, **kwargs)

    return checked
