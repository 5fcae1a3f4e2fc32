"""Leave a model's repeated layers out of a trace, which takes most of a second for each.

A layer repeats an earlier one if a dry run shows that it calls the same ops on the same shapes, and
the caller says that both are treated alike. It keeps its place and its name, and returns its input.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lorapass.capture.dry_run import DryRunError, dry_run
from lorapass.runtime.torch_internals import tree_leaves


@dataclass(frozen=True)
class LayerPattern:
    """The paths of a model's layers, in the order in which they run, and what each does.

    `results` has, for a layer whose result could be its input, how many `None`s follow that in a
    tuple, or None if there is no tuple.
    """

    layers: Sequence[str] = ()
    behaviours: Mapping[str, int] = field(default_factory=dict)
    results: Mapping[str, int | None] = field(default_factory=dict)

    def layer_of(self, name: str) -> str | None:
        """The layer that holds a module or a weight."""
        depth = self.layers[0].count(".") + 1 if self.layers else 0
        layer = ".".join(name.split(".")[:depth])
        return layer if layer in self.behaviours else None

    def repeats(
        self, treatment: Callable[[str], Hashable], kept: Collection[str]
    ) -> dict[str, str]:
        """For each layer that can be left out, the one that stands for it.

        The first stands for no other, as the graph has more before it.
        """
        firsts: dict[Hashable, str] = {}
        found = {}
        for layer in self.layers[1:]:
            first = firsts.setdefault((self.behaviours[layer], treatment(layer)), layer)
            if first != layer and layer in self.results and layer not in kept:
                found[layer] = first
        return found


def find_layer_pattern(weightless: nn.Module, example: Mapping[str, Any], few: int) -> LayerPattern:
    """The largest list of modules, if over `few` run once each, in order, and share nothing."""
    lists = [
        (p, m)
        for p, m in weightless.named_modules()
        if isinstance(m, nn.ModuleList | nn.Sequential)
    ]
    if not lists:
        return LayerPattern()
    path, holder = max(lists, key=lambda pair: sum(1 for _ in pair[1].parameters()))
    layers = {f"{path}.{name}".lstrip("."): layer for name, layer in holder.named_children()}
    uses = collections.Counter(
        id(p) for _, p in weightless.named_parameters(remove_duplicate=False)
    )
    if not few < len(layers) == len(holder) or any(uses[id(p)] > 1 for p in holder.parameters()):
        return LayerPattern()
    watcher = _Watcher()
    with contextlib.ExitStack() as pattern:
        for name, layer in layers.items():
            watcher.watch(name, layer, pattern)
        try:
            with watcher:
                dry_run(weightless, [example])
        except DryRunError:
            return LayerPattern()
    if watcher.calls != list(layers):
        return LayerPattern()
    kinds: dict[Hashable, int] = {}
    behaviours = {name: kinds.setdefault(tuple(watcher.ops[name]), len(kinds)) for name in layers}
    return LayerPattern(list(layers), behaviours, watcher.results)


@contextlib.contextmanager
def leaving_out(
    weightless: nn.Module, pattern: LayerPattern, layers: Collection[str]
) -> Iterator[None]:
    modules = [weightless.get_submodule(layer) for layer in layers]
    classes = [type(module) for module in modules]
    for layer, module in zip(layers, modules, strict=True):
        module.__class__ = _LeftOut
        vars(module)["_nones"] = pattern.results[layer]
    try:
        yield
    finally:
        for module, kind in zip(modules, classes, strict=True):
            module.__class__ = kind
            del vars(module)["_nones"]


class _LeftOut(nn.Module):
    _nones: int | None

    def forward(self, stream: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return stream if self._nones is None else (stream, *[None] * self._nones)


class _Watcher(TorchFunctionMode):
    """Lists the ops of each layer."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.ops: dict[str, list[Hashable]] = {}
        self.results: dict[str, int | None] = {}
        self._current: list[Hashable] | None = None

    def watch(self, name: str, layer: nn.Module, cleanup: contextlib.ExitStack) -> None:
        def begin(module: nn.Module, args: Any, kwargs: Any) -> None:
            self.calls.append(name)
            self._current = self.ops[name] = [id(type(module)), _outline((args, kwargs))]

        def end(module: nn.Module, args: Any, result: Any) -> None:
            self._current = None
            stream, *rest = result if type(result) is tuple and result else (result,)
            is_like_input = isinstance(stream, Tensor) and _outline(stream) == _outline(args[:1])
            if (
                is_like_input
                and all(each is None for each in rest)
                and "forward" not in vars(module)
            ):
                self.results[name] = len(rest) if stream is not result else None

        cleanup.enter_context(layer.register_forward_pre_hook(begin, with_kwargs=True))
        cleanup.enter_context(layer.register_forward_hook(end))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._current is not None and (name := getattr(func, "__name__", "")) != "__get__":
            self._current.append((name, _outline((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _outline(value: Any) -> Hashable:
    """Shapes, dtypes and whole numbers. Other constants do not change what an op costs."""
    return tuple(
        (tuple(leaf.shape), leaf.dtype) if isinstance(leaf, Tensor) else leaf
        for leaf in tree_leaves(value)
        if isinstance(leaf, Tensor | int | None)
    )
