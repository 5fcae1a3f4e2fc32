"""Refuse a config whose sizes are senseless or absurd, before they cost time or memory.

Config classes and models loop over their counts as they are built, so the file is checked first,
by what each key's name says it is. What that misses is caught while the skeleton is built.
"""

import contextlib
import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from lorapass.errors import ModelError

MAX_FILE_BYTES = 16 * 2**20
MAX_NESTING = 16
MAX_MODULES = 100_000
MAX_PARAMETERS = 10**13
MAX_BUFFER_BYTES = 2 * 2**30


class Limit(NamedTuple):
    """The largest value allowed for the config keys that match `keys`."""

    what: str
    keys: str
    most: int


# The first that matches a key holds.
LIMITS = (
    Limit("layers", r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|(\w+_)?depths?", 512),
    Limit("experts", r"(\w+_)?(num|n)_(\w+_)?experts", 2**16),
    Limit("heads", r"(\w+_)?(heads|n_head)", 2**12),
    Limit("tokens in a vocabulary", r"(\w+_)?vocab_size", 2**22),
    Limit(
        "features",
        r"(\w+_)?((hidden|intermediate)_sizes?|(head|ffn|embed)_dim)|d_(model|ff|kv)|n_(embd|inner)",
        2**18,
    ),
    Limit("labels", r"num_labels", 2**20),
    Limit("in any other count", r"(num|n)_\w+|max_\w*position\w*", 2**26),
)
# Under the names that transformers shares between models. Other sizes may be 0 or -1 for "none".
_POSITIVE = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def check_settings(settings: Mapping[str, Any], config_class: Any, where: str) -> None:
    """Refuse absurd sizes in a config file's content. `where` names the file."""
    if problem := next(_problems(settings, config_class, ()), None):
        raise ModelError(f"{where} is invalid: {problem}")


def _problems(value: Any, config_class: Any, path: tuple[str | int, ...]) -> Iterator[str]:
    if len(path) > MAX_NESTING:
        yield f"{_spelt(path[:1])} is nested deeper than the limit of {MAX_NESTING} levels"
    elif isinstance(value, Mapping):
        if config_class is not None or "model_type" in value:
            yield from _senseless_sizes(value, config_class, path)
        parts = getattr(config_class, "sub_configs", {})
        for key, item in value.items():
            # Its keys are the names of classes, which may read like sizes.
            if key != "label2id":
                yield from _problems(item, parts.get(key), (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _problems(item, None, (*path, index))
    elif isinstance(value, float) and math.isnan(value):
        yield f"{_spelt(path)} is NaN"
    elif isinstance(value, int | float):
        key = next(part for part in reversed(path) if isinstance(part, str))
        limit = next((each for each in LIMITS if re.fullmatch(each.keys, key[:100])), None)
        if limit is not None and value > limit.most:
            yield f"{_setting(path, value)}, above the limit of {limit.most:,} {limit.what}"


def _senseless_sizes(
    settings: Mapping[str, Any], config_class: Any, path: tuple[str | int, ...]
) -> Iterator[str]:
    own_names = getattr(config_class, "attribute_map", {})
    sizes: dict[str, tuple[int, str]] = {}
    for name in (*_POSITIVE, *_EXPERTS, "num_experts_per_tok"):
        key = name if name in settings else own_names.get(name, name)
        value, least = settings.get(key), int(name in _POSITIVE)
        # These are left to the class: unset, one for each part, or its own default.
        is_free = isinstance(value, list | dict | None) or value == getattr(config_class, key, None)
        if not is_free and (type(value) is not int or value < least):
            yield f"{_setting((*path, key), value)}, but must be a whole number from {least}"
        elif type(value) is int:
            sizes[name] = value, _setting((*path, key), value)
    heads, groups = sizes.get("num_attention_heads"), sizes.get("num_key_value_heads")
    if heads and groups and groups[0] > 0 and heads[0] % groups[0]:
        yield f"{groups[1]}, which does not divide the {heads[0]} attention heads"
    experts = next((sizes[name] for name in _EXPERTS if name in sizes), None)
    if experts and (chosen := sizes.get("num_experts_per_tok")) and chosen[0] > experts[0]:
        yield f"{chosen[1]}, but {experts[1]}"


def _setting(path: tuple[str | int, ...], value: Any) -> str:
    return f"{_spelt(path)} is {reprlib.repr(value)}"


def _spelt(path: tuple[str | int, ...]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in path)
    return "".join(parts).removeprefix(".")


@contextlib.contextmanager
def limited_modules() -> Iterator[None]:
    """Stop a constructor that makes modules without end."""
    made = 0

    def count(*registration: Any) -> None:
        nonlocal made
        made += 1
        if made > MAX_MODULES:
            raise ModelError(f"it has more modules than the limit of {MAX_MODULES:,}")

    with nn.modules.module.register_module_module_registration_hook(count):
        yield


def check_skeleton(model: nn.Module) -> None:
    """Refuse a model on the meta device whose parameters or buffers would be too large."""
    if (count := sum(each.numel() for each in model.parameters())) > MAX_PARAMETERS:
        raise ModelError(f"it has {count:,} parameters, above the limit of {MAX_PARAMETERS:,}")
    sizes = {name: each.numel() * each.itemsize for name, each in model.named_buffers()}
    if sum(sizes.values()) > MAX_BUFFER_BYTES:
        raise ModelError(
            f"its buffers, such as {max(sizes, key=sizes.__getitem__)}, take "
            f"{sum(sizes.values()):,} bytes, above the limit of {MAX_BUFFER_BYTES >> 30} GiB"
        )
