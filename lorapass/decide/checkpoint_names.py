"""A model's paths as an adapter's file has them: those of the class that its checkpoint declares.

They differ from the model's own under a wrapper that adds no weights, and where the causal LM is
the text part of a multimodal model.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from lorapass.config.plan import Plan
from lorapass.decide.declared_classes import declared_classes
from lorapass.utils.wrapped_models import is_within, joined, pretrained_parts

# A regex that only lists whole paths, as a saved adapter's does.
_PATHS = re.compile(r"([\w|]|\\\W)+")


@dataclass(frozen=True)
class Naming:
    """The paths in the file of an adapter for the module at `part`, and the way back.

    PEFT gets a `model_class`, with these `modules`. `child_paths` has the path in that class of
    each of the part's children, where it is another.
    """

    part: str
    model_class: type
    modules: tuple[str, ...]
    child_paths: Mapping[str, str]

    @classmethod
    def of(cls, model: nn.Module, part: str) -> Self:
        if declared := declared_classes(model).get(part):
            return cls(part, *declared)
        module = model.get_submodule(part)
        return cls(part, type(module), tuple(path for path, _ in module.named_modules()), {})

    def covers(self, path: str) -> bool:
        return is_within(path, self.part)

    def in_file(self, path: str) -> str:
        return _moved(path.removeprefix(self.part).removeprefix("."), self.child_paths)

    def in_model(self, path: str) -> str:
        return joined(self.part, _moved(path, self._children))

    def plan_in_model(self, plan: Plan) -> Plan:
        """The plan with the model's own paths. Only a regex needs a wrapper's prefix."""
        escaped = {re.escape(declared): re.escape(own) for declared, own in self._children.items()}
        changes: dict[str, Any] = {}
        for setting in ("targets", "exclude", "train_modules", "target_parameters"):
            if not isinstance(names := getattr(plan, setting), str):
                changes[setting] = [_moved(name, self._children) for name in names]
            elif _PATHS.fullmatch(names):
                paths = (re.sub(r"\\(.)", r"\1", each) for each in names.split("|"))
                own = (path for each in paths for path in (each, self.in_model(each)))
                changes[setting] = "|".join(map(re.escape, dict.fromkeys(own)))
        for setting in ("rank_pattern", "alpha_pattern"):
            patterns = getattr(plan, setting).items()
            changes[setting] = {_moved(key, escaped, r"\."): value for key, value in patterns}
        return dataclasses.replace(plan, **changes)

    @property
    def _children(self) -> dict[str, str]:
        return {declared: child for child, declared in self.child_paths.items()}


def saved_part(model: nn.Module, paths: Iterable[str]) -> str:
    """The transformers model that holds all these tensors, or else the model itself."""
    parts = pretrained_parts(model)
    return parts[0] if parts and all(is_within(path, parts[0]) for path in paths) else ""


def plan_in_model(model: nn.Module, plan: Plan) -> Plan:
    """The plan with the model's own paths, where it has the declared class's, as adapters do."""
    names = (plan.targets, plan.exclude, plan.train_modules, plan.target_parameters)
    if "." not in str((names, list(plan.rank_pattern), list(plan.alpha_pattern))):
        return plan  # Which spares building that class.
    return Naming.of(model, saved_part(model, ())).plan_in_model(plan)


def _moved(path: str, moves: Mapping[str, str], dot: str = ".") -> str:
    for old, new in moves.items():
        if path == old or path.startswith(old + dot):
            return new + path.removeprefix(old)
    return path
