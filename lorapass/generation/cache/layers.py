"""What the compiled step knows of the layers of transformers' `DynamicCache`."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from lorapass.generation.sources import State
from lorapass.generation.unsupported import UnsupportedError

_BOTH = {"LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"}
_RECURRENT = {"LinearAttentionLayer", *_BOTH}
_ATTENTION = {"DynamicLayer", "DynamicSlidingWindowLayer", *_BOTH}
_KNOWN = {*_RECURRENT, *_ATTENTION, "DummyLayer"}


def check_cache(cache: Any) -> None:
    """Refuse a cache that does more than hold keys, values and recurrent states."""
    if type(cache) is not DynamicCache or cache.offloading:
        article = "an offloaded" if getattr(cache, "offloading", False) else "a"
        raise UnsupportedError(f"its cache is {article} {type(cache).__name__}")
    for layer in cache.layers:
        if type(layer).__name__ not in _KNOWN:
            raise UnsupportedError(f"its cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise UnsupportedError("its cache keeps earlier states, to go back to them")


def is_attention(layer: Any) -> bool:
    return type(layer).__name__ in _ATTENTION


def is_recurrent(layers: Sequence[Any]) -> bool:
    return any(type(layer).__name__ in _RECURRENT for layer in layers)


def length_of(layers: Sequence[Any]) -> int:
    """How many tokens the attention layers have seen."""
    return max((int(layer.get_seq_length()) for layer in layers if is_attention(layer)), default=0)


def has_states(layers: Sequence[Any]) -> bool:
    """Whether the recurrent layers have seen a token. After a reset they keep their tensors."""
    flags = (getattr(layer, "has_previous_state", False) for layer in layers)
    return any(any(each.values()) if isinstance(each, dict) else each for each in flags)


def tensors_in(index: int, layer: Any) -> dict[State, Tensor]:
    """A layer's tensors, apart from its keys and values."""
    found = {}
    for name, value in vars(layer).items():
        entries = value.items() if isinstance(value, dict) else [(None, value)]
        for key, tensor in entries:
            if isinstance(tensor, Tensor) and name not in ("keys", "values"):
                found[State(index, name, key)] = tensor
    return found


def states_in(layers: Sequence[Any]) -> dict[State, Tensor]:
    """The tensors with a state for each row."""
    tensors = (item for each in enumerate(layers) for item in tensors_in(*each).items())
    return {state: tensor for state, tensor in tensors if tensor.ndim}


def tensor_at(layers: Sequence[Any], state: State) -> Tensor:
    value = vars(layers[state.layer])[state.name]
    return value if state.key is None else value[state.key]


def kind_of_cache(layers: Sequence[Any]) -> Hashable:
    """What caches have in common that one step can serve."""
    windows = {(at, each.sliding_window) for at, each in enumerate(layers) if _slides(each)}
    states = {(state, each.shape[1:], each.dtype) for state, each in states_in(layers).items()}
    return frozenset(windows), frozenset(states)


def _slides(layer: Any) -> bool:
    return "sliding_window" in vars(layer)
