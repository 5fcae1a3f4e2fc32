"""A model's compiled steps, which are kept for as long as its modules stay as they are."""

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from lorapass.compiler.local_target import local_target
from lorapass.decide.decisions import Decisions
from lorapass.errors import LorapassError
from lorapass.generation.cache.layers import kind_of_cache
from lorapass.generation.calls import ModelCall
from lorapass.generation.capturing.step import capture_step
from lorapass.generation.graph_runner import GraphStep
from lorapass.generation.native.step import NativeStep
from lorapass.generation.unsupported import UnsupportedError
from lorapass.notices import logger
from lorapass.passes.ir.target import Target
from lorapass.utils.text import first_line

Step = NativeStep | GraphStep
_MOST_STEPS = 32
# transformers makes these anew whenever TRL switches checkpointing back on after generating.
_OF_CHECKPOINTING = frozenset(("_require_grads_hook", "_require_grads_hooks"))


class Steps:
    """The steps of one model, by what they can take. A refusal is kept too."""

    def __init__(self, model: nn.Module, decisions: Decisions) -> None:
        self.model, self._decisions = model, decisions
        self._lock = threading.Lock()
        self._known: dict[Hashable, Step | str] = {}
        # The ids of all that the modules held, and those objects, which keeps the ids unique.
        self._ids: list[int] = []
        self._held: list[Any] = []

    def forget_if_changed(self, modules: list[nn.Module]) -> None:
        """Forget all steps if a module has got another attribute, child, setting or `forward`.

        Parameters and buffers may be replaced, since each generation reads them anew.
        """
        configs = {id(c): c for each in modules if (c := vars(each).get("config")) is not None}
        tables = [vars(each) for each in (*modules, *configs.values()) if hasattr(each, "__dict__")]
        kinds = [type(each) for each in modules]
        held: list[Any] = [*modules, *kinds, *(kind.forward for kind in dict.fromkeys(kinds))]
        held += [v for table in tables for k, v in table.items() if k not in _OF_CHECKPOINTING]
        held += [each is None for module in modules for each in module._parameters.values()]
        if (ids := list(map(id, held))) != self._ids:
            self._ids, self._held, self._known = ids, held, {}

    def native_kernel(self, device: torch.device) -> str | None:
        """The kernel that runs native steps on that device, if any does."""
        target = self._target(device)
        is_native = target.has_cpu_kernels and target.compute_dtype != torch.float16
        return target.kernel if is_native else None

    def get(self, call: ModelCall, rows: int, may_compile: bool = True) -> Step | None:
        """The step that continues `call` for so many rows. None if it must not be compiled now."""
        device = call.inputs["input_ids"].device
        target, is_native = self._target(device), self.native_kernel(device) is not None
        rows = 1 if is_native else rows
        key = call.kind, kind_of_cache(vars(call.cache)["layers"]), target, rows
        with self._lock:
            step = self._known.get(key)
            constants = step.captured.constants if isinstance(step, Step) else ()
            if not all(each.is_as_recorded() for each in constants):
                step = None
            if step is None and may_compile:
                if len(self._known) >= _MOST_STEPS:
                    del self._known[next(iter(self._known))]
                step = self._known[key] = self._compile(call, rows, target, is_native)
        if isinstance(step, str):
            raise UnsupportedError(step)
        return step

    def _target(self, device: torch.device) -> Target:
        return local_target(self._decisions.plan.precision, device)

    def _compile(self, call: ModelCall, rows: int, target: Target, is_native: bool) -> Step | str:
        try:
            with torch.inference_mode(False), torch.no_grad():
                captured = capture_step(self.model, self._decisions, target, call, rows)
                return NativeStep(captured, target.kernel) if is_native else GraphStep(captured)
        except UnsupportedError as error:
            return str(error)
        except (LorapassError, MemoryError):
            raise
        except Exception as error:
            logger.debug("the decode step did not compile", exc_info=True)
            # The model is right without it. If the model itself fails, it will do so again.
            return f"compiling its step failed with {type(error).__name__}: {first_line(error)}"
