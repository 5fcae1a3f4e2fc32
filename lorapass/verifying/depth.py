"""Cut a config's layers down to one of each type, by what its fields are called."""

import re
from bisect import bisect_left
from collections import defaultdict
from typing import Any

_TOTAL = "num_hidden_layers"
_DEPTH = re.compile(
    r"(n|num)_(hidden_|decoder_|encoder_|input_|output_|recurrent_)?(layers?|blocks)(_per_stack)?"
    r"|(decoder|encoder)_layers|depth"
)
# Lists of the layers that are of some type, and numbers at which another type begins.
_MEMBERS = re.compile(r".*(_layers|layer_ids|layer_indices|_idxs)")
_BOUNDARY = re.compile(
    r"first_k_\w+|.*(dense|window)_layers|.*layer_(start_index|index_(start|end))"
)
_LAST = re.compile(r".*layer_end_index")
_FROM_THE_END = re.compile(r".*shared_layers")
_PERIOD = re.compile(
    r".*(layer_period|every_n_layers|_interval|window_pattern|layer_group_size)|n_layers_per_.*"
)
_OFFSET = re.compile(r".*layer_offset")
# A list with more values than this numbers the layers, and tells no types apart.
_MOST_LAYER_TYPES = 4


def with_fewer_layers(fields: dict[str, Any], least: int, of_each: int) -> dict[str, Any]:
    """At least `least` layers where there are so many, with the first `of_each` of every type."""
    depths = {k: v for k, v in fields.items() if _DEPTH.fullmatch(k) and type(v) is int and v > 0}
    if not depths:
        return fields
    depth = depths.get(_TOTAL, max(depths.values()))
    types: dict[str, list[int]] = defaultdict(list)
    for layer in range(depth):
        types[repr([_layer_type(*field, layer, depth) for field in fields.items()])].append(layer)
    firsts = {layer for layers in types.values() for layer in layers[:of_each]}
    others = [layer for layer in range(depth) if layer not in firsts]
    kept = sorted([*firsts, *others[: max(least - len(firsts), 0)]])
    fewer = {name: min(count, len(kept)) for name, count in depths.items()}
    parts = [name for name in depths if name != _TOTAL]
    if _TOTAL in depths and parts and depth > max(depths[name] for name in parts):
        # The total counts each part's layers, once or for each time that it runs.
        times, rest = divmod(depth, sum(depths[name] for name in parts))
        if not rest:
            fewer[_TOTAL] = times * sum(fewer[name] for name in parts)
            kept = list(range(fewer[_TOTAL]))
    return {name: _renumbered(name, value, kept, depth) for name, value in fields.items()} | fewer


def _is_for_each_layer(name: str, value: Any, depth: int) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) == depth
    return is_list and "token" not in name and list(value) != list(range(depth))


def _lists_members(name: str, value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and bool(_MEMBERS.fullmatch(name))
    return is_list and all(type(item) is int for item in value)


def _layer_type(name: str, value: Any, layer: int, depth: int) -> Any:
    """What one field says about one layer."""
    if _is_for_each_layer(name, value, depth):
        return value[layer] if len(set(map(repr, value))) <= _MOST_LAYER_TYPES else None
    if _lists_members(name, value):
        return layer in value
    if type(value) is int and _BOUNDARY.fullmatch(name):
        return layer < value
    if type(value) is int and _FROM_THE_END.fullmatch(name):
        return layer < depth - value
    return None


def _renumbered(name: str, value: Any, kept: list[int], depth: int) -> Any:
    if _is_for_each_layer(name, value, depth):
        points_at_layers = _lists_members(name, value) and max(value) > 1
        return [bisect_left(kept, value[at]) if points_at_layers else value[at] for at in kept]
    if _lists_members(name, value):
        return [at for at, layer in enumerate(kept) if layer in value]
    if isinstance(value, list | tuple) and name.endswith("_types"):
        return _shorter_cycle(value, len(kept))
    if isinstance(value, dict) and "layer" in name and all(str(key).isdecimal() for key in value):
        return {str(kept.index(int(key))): v for key, v in value.items() if int(key) in kept}
    if type(value) is not int or value < 0:
        return value
    if _BOUNDARY.fullmatch(name):
        return bisect_left(kept, value)
    if _LAST.fullmatch(name):
        return bisect_left(kept, value + 1) - 1
    if _FROM_THE_END.fullmatch(name):
        return len(kept) - bisect_left(kept, depth - value)
    if _PERIOD.fullmatch(name):
        return min(value, 2)
    return min(value, 1) if _OFFSET.fullmatch(name) else value


def _shorter_cycle(types: Any, depth: int) -> Any:
    """Shorten a cycle of layer types: bare, or as pairs of some types and their count."""
    if all(isinstance(each, str) for each in types):
        return list(dict.fromkeys(types))
    if len(types) == 1 and len(types[0]) == 2:
        return [[[types[0][0][at % len(types[0][0])] for at in range(depth)], 1]]
    return types
