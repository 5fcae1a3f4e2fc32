"""A dry run that records a graph of a weightless model, in a fraction of a trace's time.

Weights must be quantized and adapters created before the first real call, so what a linear is
used for has to be learnt earlier. The run uses tiny real tensors, which lets it pass through
data-dependent code and graph breaks alike; only ops on large weights are skipped.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from lorapass.capture.example_inputs import call_on
from lorapass.capture.kernel_hooks.rerouting import rerouted
from lorapass.capture.weightless import is_stub, stub_like
from lorapass.conventions import IGNORED_LABEL
from lorapass.passes.ir.edit import item
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import annotate, describe_value
from lorapass.passes.manager import CANONICAL, run_passes
from lorapass.runtime.lowering.spellings import is_choice, is_grouped_mm
from lorapass.runtime.torch_internals import tree_leaves, tree_map_only
from lorapass.utils.text import first_line

_LARGE = 2**16
_LOSSES = (nn.functional.cross_entropy, nn.functional.nll_loss)


class DryRunError(Exception):
    """The error when no example input runs. It carries the first reason."""


@dataclass(frozen=True)
class Targets:
    """The labels that a cross-entropy was given."""

    labels: Tensor
    ignore_index: int

    @property
    def count(self) -> int:
        return int((self.labels != self.ignore_index).sum())


@dataclass(frozen=True)
class DryRun:
    """One run on an `example`. `program.names` has the path of each parameter that it read.

    `output` is what the model returned, with meaningless values. `targets` are those of its last
    cross-entropy, if it had one.
    """

    program: Program
    example: Mapping[str, Any]
    output: Any
    targets: Targets | None


def dry_run(weightless: nn.Module, examples: Iterable[Mapping[str, Any]]) -> DryRun:
    """The canonical graph of the first example that runs."""
    reasons = []
    for example in examples:
        try:
            run = _record(weightless, example)
        except Exception as error:
            reasons.append(f"{type(error).__name__}: {first_line(error)}")
            continue
        run_passes(run.program, CANONICAL)
        return run
    raise DryRunError(reasons[0] if reasons else "its forward takes no named argument")


def loss_targets(weightless: nn.Module, example: Mapping[str, Any]) -> Targets | None:
    """What the last cross-entropy of a dry run was given. None if there was none, or no run."""
    try:
        return _record(weightless, example).targets
    except Exception:
        return None


def _record(weightless: nn.Module, example: Mapping[str, Any]) -> DryRun:
    try:
        return _record_in_mode(weightless, example, training=False)
    except RuntimeError as error:
        # Some models rescale their weights for inference, which a stub cannot take.
        if "written-to tensor" not in str(error):
            raise
        return _record_in_mode(weightless, example, training=True)


def _record_in_mode(weightless: nn.Module, example: Mapping[str, Any], training: bool) -> DryRun:
    recorder = _Recorder({id(p): name for name, p in weightless.named_parameters()})
    modes = [(module, module.training) for module in weightless.modules()]
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            weightless.train(training)
            with rerouted(weightless), recorder:
                result = call_on(weightless, example)
    finally:
        for module, mode in modes:
            module.training = mode
    return DryRun(recorder.finish(result), example, result, recorder.targets)


class _Recorder(TorchFunctionMode):
    """Builds a graph of the torch-level calls that run under it."""

    def __init__(self, parameter_names: Mapping[int, str]) -> None:
        super().__init__()
        self._graph = fx.Graph()
        self._end = self._graph.output(())
        self._parameter_names = parameter_names
        self._names: dict[fx.Node, str] = {}
        self._nodes: dict[int, fx.Node] = {}
        # Holding every value keeps ids unique, and shows later writes to it.
        self._values: dict[fx.Node, Any] = {}
        self.targets: Targets | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        versions = [tensor._version for tensor in inputs]
        result = evaluate_on_stubs(func, args, kwargs, inputs)
        if func in _LOSSES and not args[1].is_floating_point():
            self.targets = Targets(args[1], kwargs.get("ignore_index", IGNORED_LABEL))
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        writes = versions != [tensor._version for tensor in inputs]
        if writes or any(id(tensor) not in map(id, inputs) for tensor in made):
            self._add(func, args, kwargs, result)
        return result

    def finish(self, result: Any) -> Program:
        returned = (self._nodes.get(id(leaf)) for leaf in tree_leaves(result))
        self._end.args = (tuple(node for node in returned if node is not None),)
        annotate(self._values)
        module = fx.GraphModule(nn.Module(), fx.Graph())
        # Never executed, so no code is generated for it.
        module._graph = self._graph
        return Program(module, self._names)

    def _add(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._node_for)
        name = getattr(func, "__name__", "")
        with self._graph.inserting_before(self._end):
            if name == "__get__":
                node = self._graph.call_function(getattr, (args[0], func.__self__.__name__))
            elif getattr(Tensor, name, None) is func:
                node = self._graph.call_method(name, tuple(args), dict(kwargs))
            else:
                node = self._graph.call_function(func, tuple(args), dict(kwargs))
        self._bind(node, result)
        if isinstance(result, tuple | list):
            node.meta["value"] = describe_value(result)
            for index, part in enumerate(result):
                self._bind(item(self._end, node, index), part)

    def _node_for(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            with self._graph.inserting_before(None):
                node = self._graph.placeholder(f"input_{len(self._values)}")
            if id(value) in self._parameter_names:
                self._names[node] = self._parameter_names[id(value)]
            self._bind(node, value)
        return self._nodes[id(value)]

    def _bind(self, node: fx.Node, value: Any) -> None:
        self._values[node] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node


def is_large_stub(tensor: Tensor) -> bool:
    return tensor.numel() > _LARGE and is_stub(tensor)


def evaluate_on_stubs(func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
    """Run an op. If it reads a large weight, work out its shapes alone and answer with zeros."""
    if is_grouped_mm(func) and args[1].ndim == 3 and is_stub(args[1]):
        # Its kernels, even the meta one, refuse most strides and dtypes.
        return args[0].new_zeros(*args[0].shape[:-1], args[1].shape[-1])
    if func is Tensor.__getitem__ and args[0].ndim == 3 and is_stub(args[0]) and is_choice(args[1]):
        # One expert, or one for each token: weights still. An index on meta would have no value.
        picked = torch.arange(len(args[0]))[args[1]]
        return args[0].new_zeros(()).expand(*picked.shape, *args[0].shape[1:])
    if not any(map(is_large_stub, inputs)) or getattr(func, "__name__", "") == "__get__":
        return func(*args, **kwargs)
    weightless_copies = {id(tensor): torch.empty_like(tensor, device="meta") for tensor in inputs}
    args, kwargs = tree_map_only(
        Tensor, lambda tensor: weightless_copies[id(tensor)], (args, kwargs)
    )
    originals = {id(weightless_copies[id(tensor)]): tensor for tensor in inputs}

    def answer(shaped: Tensor) -> Tensor:
        if id(shaped) in originals:
            return originals[id(shaped)]
        is_weight = any(shaped.numel() == t.numel() and is_stub(t) for t in inputs)
        return stub_like(shaped) if is_weight else torch.zeros(shaped.shape, dtype=shaped.dtype)

    return tree_map_only(Tensor, answer, func(*args, **kwargs))
