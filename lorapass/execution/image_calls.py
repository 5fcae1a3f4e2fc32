"""A call with images, as one graph for each tower and one for the language model with its loss.

The code between them drops padding tiles, splits features by image and counts positions. It reads
values, so no graph can hold it. So the model first runs as it is, with its towers traced, until it
calls its text decoder. Then the model is traced without images, but with a decoder that gets the
arguments of that first call. Gradients flow back through them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from lorapass.capture.dynamo import (
    Backend,
    Traced,
    TraceError,
    refusing_breaks,
    tracing_selections,
    with_all_sizes_dynamic,
)
from lorapass.capture.towers import decoder_path, tower_paths
from lorapass.capture.transformers_calls import prepare_hidden_states
from lorapass.chat.images import row_images_of, with_image_tensors
from lorapass.config.plan import Plan
from lorapass.errors import ModelError, PlanError
from lorapass.notices import notice
from lorapass.runtime.torch_internals import tree_map_only

# The keyword under which the decoder's arguments enter the trace.
_FOR_THE_DECODER = "lorapass_decoder"
# A trace depends on the keys of hooks, and torch would give a new one at each call.
_HOOK = -1


def with_pixels(model: nn.Module, plan: Plan, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, with the processor's tensors in the place of any rows' images."""
    if row_images_of(kwargs):
        if plan.pp > 1:
            raise PlanError("pp needs the model as one graph, but its images have their own")
        if not tower_paths(model):
            raise ModelError("the batch has images, but the model no tower: load(images=True)")
    return with_image_tensors(kwargs)


class _DecoderReached(BaseException):
    """It carries the decoder's arguments out through the model, whatever that catches."""


class ImageCalls:
    """Divides the calls of one model at its text decoder."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._given: Any = None

    def takes(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        has_images = kwargs.get("pixel_values") is not None and not args
        return has_images and isinstance(kwargs.get("input_ids"), Tensor) and bool(self._decoder)

    @functools.cached_property
    def trains_a_tower(self) -> bool:
        return any(each.requires_grad for tower in self._towers for each in tower.parameters())

    def up_to_decoder(
        self, forward: Callable[..., Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """Run the towers, and return the arguments for `from_decoder`. None if it is not called."""
        try:
            with (
                _replacing_forwards({**self._towers, self._decoder: _stop}),
                _keeping_attributes(self._model.base_model),
            ):
                forward(**kwargs)
        except _DecoderReached as reached:
            shape = kwargs["input_ids"].shape
            of_text = {
                key: value
                for key, value in kwargs.items()
                if not isinstance(value, Tensor | list) or getattr(value, "shape", None) == shape
            }
            given = tree_map_only(Tensor, with_all_sizes_dynamic, reached.args)
            return {**of_text, _FOR_THE_DECODER: given}
        return None

    def from_decoder(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """The function to trace, which runs within `resuming`."""

        def resumed(**kwargs: Any) -> Any:
            self._given = kwargs.pop(_FOR_THE_DECODER)
            try:
                return forward(**kwargs)
            finally:
                self._given = None

        return resumed

    @contextlib.contextmanager
    def resuming(self) -> Iterator[None]:
        """The scope in which the decoder gets the given arguments.

        A hook gives them: behind another `forward`, its layers would each be traced anew.
        """
        hooks, with_kwargs = (
            self._decoder._forward_pre_hooks,
            self._decoder._forward_pre_hooks_with_kwargs,
        )
        hooks[_HOOK], with_kwargs[_HOOK] = self._give_arguments, True
        try:
            # Some decoders add a tower's inner features to the image tokens, which a mask selects.
            with tracing_selections():
                yield
        finally:
            del hooks[_HOOK], with_kwargs[_HOOK]

    @functools.cached_property
    def _decoder(self) -> Any:
        path = decoder_path(self._model)
        return path and self._model.get_submodule(path)

    @functools.cached_property
    def _give_arguments(self) -> Callable[..., Any]:
        return lambda *_: self._given

    @functools.cached_property
    def _towers(self) -> dict[nn.Module, Callable[..., Any]]:
        modules = {path: self._model.get_submodule(path) for path in tower_paths(self._model)}
        return {each: _Tower(path, each, self._backend) for path, each in modules.items()}


class _Tower:
    """A tower's `forward`, as one graph if it can be one."""

    def __init__(self, path: str, module: nn.Module, backend: Backend) -> None:
        self._path, self._module, self._forward = path, module, module.forward
        self._traced: Traced | None = Traced(module.forward, backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._traced is not None:
            prepare_hidden_states(self._module, kwargs)
            # A projector's input needs a gradient, and `Traced` would leave its sizes fixed.
            args, kwargs = tree_map_only(
                Tensor,
                lambda x: with_all_sizes_dynamic(x) if x.requires_grad else x,
                (args, kwargs),
            )
            try:
                with refusing_breaks():
                    return self._traced(*args, **kwargs)
            except TraceError as error:
                self._traced = None
                notice(
                    f"{self._path} is not one graph ({error}). Its linears are fused with their "
                    "adapters, but the rest of it runs op by op, and none of it is recomputed"
                )
        return self._forward(*args, **kwargs)


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _DecoderReached(args, kwargs)


@contextlib.contextmanager
def _keeping_attributes(module: Any) -> Iterator[None]:
    """Undo what a call notes for generation, such as offsets of positions: traces depend on it."""
    before = dict(vars(module))
    try:
        yield
    finally:
        vars(module).update(before)


@contextlib.contextmanager
def _replacing_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own
