"""The modules that a plan trains whole."""

from collections.abc import Sequence

from torch import nn

from lorapass.decide.match_targets import matches
from lorapass.errors import PlanError, did_you_mean
from lorapass.peft_format.lora_config import TASK_HEADS

_ALTERNATIVES = {name for names in TASK_HEADS.values() for name in names}


def separate_trained(weightless: nn.Module, names: Sequence[str]) -> tuple[str, ...]:
    """Untie the parameters of the modules that are trained whole, and return their paths."""
    modules = dict(weightless.named_modules())
    unknown = [name for name in names if not any(matches([name], path) for path in modules)]
    if unknown and (set(unknown) - _ALTERNATIVES or len(unknown) == len(names)):
        name = next((name for name in unknown if name not in _ALTERNATIVES), unknown[0])
        suffixes = sorted({path.rpartition(".")[2] for path in modules})
        raise PlanError(f"train_modules: {name!r} matches no module.{did_you_mean(name, suffixes)}")
    paths: dict[str, None] = {}
    for root in (path for path in modules if matches(names, path)):
        if not list(modules[root].parameters()):
            raise PlanError(f"train_modules: {root} must have parameters")
        for path, module in modules[root].named_modules(prefix=root):
            for name, parameter in list(module.named_parameters(recurse=False)):
                module._parameters[name] = nn.Parameter(parameter.data, requires_grad=False)
                paths[f"{path}.{name}"] = None
    return tuple(paths)
