"""The larger class that a checkpoint declares, for each text model within a module."""

from typing import TYPE_CHECKING

from torch import nn

from lorapass.utils.wrapped_models import pretrained_parts

if TYPE_CHECKING:
    from lorapass.pretrained.declared import Declared

# Where a bound model keeps its `Origin`.
ORIGIN_ATTRIBUTE = "_lorapass_origin"


def declared_classes(model: nn.Module) -> dict[str, "Declared"]:
    """The larger classes, by the path of each transformers model whose checkpoint declares one."""
    if ORIGIN_ATTRIBUTE in vars(model):
        return vars(model)[ORIGIN_ATTRIBUTE].declared
    if not (parts := pretrained_parts(model)):
        return {}
    from lorapass.pretrained.declared import declared_around

    found = {part: declared_around(model.get_submodule(part)) for part in parts}
    return {part: declared for part, declared in found.items() if declared is not None}
