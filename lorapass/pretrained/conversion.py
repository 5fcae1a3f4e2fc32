"""From a checkpoint's keys to a model's names, by transformers' own conversion mappings.

These mappings have no public API, so this is the only module that uses them.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


@dataclass
class Conversion:
    """Stored tensors that give one or more of the model's, the first of which is `name`.

    Without a `converter`, one stored tensor is taken as it is.
    """

    name: str
    converter: Any = None
    pattern_of_key: dict[str, str | None] = field(default_factory=dict)

    def apply(self, read: Callable[[str], Tensor], model: Any) -> dict[str, Tensor]:
        """The model's tensors by name. On meta tensors this gives their shapes for free."""
        if self.converter is None:
            return {self.name: read(next(iter(self.pattern_of_key)))}
        converter = copy.deepcopy(self.converter)  # It collects its inputs in itself.
        for key, pattern in self.pattern_of_key.items():
            converter.add_tensor(self.name, key, pattern, partial(read, key))
        results = converter.convert(self.name, model=model, config=model.config)
        return {
            name: result[0] if isinstance(result, list) else result
            for name, result in results.items()
        }


def find_conversions(model: Any, keys: Iterable[str]) -> list[Conversion]:
    """Group the stored keys by what they give. Keys that the model has no use for are left out."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix
    conversions: dict[str, Conversion] = {}
    # In natural order, so that expert 10 is stacked after expert 9.
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted:
            conversion = conversions.setdefault(name, Conversion(name, converter_of.get(pattern)))
            conversion.pattern_of_key[key] = pattern
    return list(conversions.values())
