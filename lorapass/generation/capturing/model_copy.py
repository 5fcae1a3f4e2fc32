"""A copy of a model's modules that shares its tensors, so that recording changes nothing."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from lorapass.generation.sources import Constant
from lorapass.generation.unsupported import UnsupportedError


class ModelCopy:
    """A copy of `original`, as `model`, that uses the attention registered as `attention`."""

    def __init__(self, original: nn.Module, attention: str) -> None:
        self._attention = attention
        self._copies: dict[int, nn.Module] = {}
        self._configs: dict[int, Any] = {}
        self._places: dict[int, list[tuple[Any, str]]] = defaultdict(list)
        self.model = self._copy(original)
        self._before = self._contents()

    def constant_of(self, tensor: Tensor) -> Constant:
        return Constant(tensor, self._places.get(id(tensor), []))

    def around_layers(self, hook: Callable[..., None]) -> None:
        """Call `hook` before and after each of the model's repeated layers."""
        for layer in _layers_in(self.model):
            layer.register_forward_pre_hook(hook)
            layer.register_forward_hook(hook)

    def check_unchanged(self) -> None:
        """Refuse a model that keeps something from one step to the next outside its cache."""
        pairs = zip(self._copies.values(), self._before, self._contents(), strict=True)
        for module, before, after in pairs:
            for name, value in after.items():
                if value is not before.get(name) and isinstance(value, Tensor | list | tuple):
                    raise UnsupportedError(f"{type(module).__name__} sets its {name} in each step")

    def _contents(self) -> list[dict[str, Any]]:
        return [vars(each) | each._buffers for each in self._copies.values()]

    def _copy(self, module: Any) -> Any:
        if module is None or id(module) in self._copies:
            return self._copies.get(id(module))
        twin = self._copies[id(module)] = shallow_copy(module)
        attributes = vars(twin)
        for name in ("forward", "_compiled_call_impl"):
            attributes.pop(name, None)
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                self._places[id(tensor)].append((table, name))
        attributes.update(
            _modules={name: self._copy(child) for name, child in module._modules.items()},
            _buffers=dict(module._buffers),
            _forward_hooks=OrderedDict(),
            _forward_pre_hooks=OrderedDict(),
        )
        if isinstance(attributes.get("config"), PreTrainedConfig):
            attributes["config"] = self._config(attributes["config"])
            # It would read the tokens, only to warn of the mask that a recording never has.
            attributes["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        return twin

    def _config(self, config: Any) -> Any:
        if id(config) not in self._configs:
            twin = self._configs[id(config)] = copy.deepcopy(config)
            twin._attn_implementation = self._attention
            # This spelling needs no sorting, and no loop over the experts that were picked.
            twin._experts_implementation = "batched_mm"
        return self._configs[id(config)]


def shallow_copy(value: Any, kind: type | None = None) -> Any:
    """A new object with the very same attributes, past any rules that its class has for copies."""
    twin: Any = object.__new__(kind or type(value))
    vars(twin).update(vars(value))
    return twin


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child.children() if isinstance(child, nn.ModuleList) else _layers_in(child)
