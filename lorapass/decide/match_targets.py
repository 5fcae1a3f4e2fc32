"""Match a plan's `targets` against module names, by PEFT's rules."""

import re
from collections.abc import Sequence

from lorapass.errors import PlanError, did_you_mean


def matches(targets: str | Sequence[str], name: str) -> bool:
    """Whether a name is a target. A string is a regex; a list has names or dotted suffixes."""
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(name == target or name.endswith(f".{target}") for target in targets)


def matches_all(targets: str | Sequence[str], names: Sequence[str]) -> bool:
    return bool(names) and all(matches(targets, name) for name in names)


def fused_parts(name: str) -> list[str]:
    """The names that a fused weight stands for: `gate_proj` and `up_proj` for `gate_up_proj`."""
    owner, dot, leaf = name.rpartition(".")
    *words, last = leaf.split("_")
    return [f"{owner}{dot}{word}_{last}" for word in words] if len(words) > 1 else []


def matches_stack(targets: str | Sequence[str], path: str) -> bool:
    """Whether a stack of experts is a target, by its own name or by those of all its parts."""
    return matches(targets, path) or matches_all(targets, fused_parts(path))


def check_targets(
    targets: str | Sequence[str], linears: Sequence[str], others: dict[str, str]
) -> None:
    """Refuse a target that names no linear. `others` has the class of each other module."""
    suffixes = sorted({name.rpartition(".")[2] for name in linears})
    known = f" The model's linears are named: {', '.join(suffixes)}."
    for target in [targets] if isinstance(targets, str) else targets:
        alone = target if isinstance(targets, str) else [target]
        if any(matches(alone, name) for name in linears):
            continue
        if wrong := next((name for name in others if matches(alone, name)), None):
            raise PlanError(
                f"target {target!r} is {wrong} ({others[wrong]}); only linears take adapters. To "
                "train it whole, move it to train_modules. For LoRA on an embedding or a "
                'convolution, keep the PEFT model and use torch.compile(model, backend="lorapass").'
                + known
            )
        hint = did_you_mean(target, suffixes)
        if isinstance(targets, str) and target in suffixes:
            hint = f" A string is a regex over whole names: write [{target!r}] for a suffix."
        raise PlanError(f"target {target!r} matches no linear.{hint}{known}")


def check_target_parameters(targets: Sequence[str], weights: Sequence[str]) -> None:
    """Refuse a name that is the path of no linear's or stack's weight."""
    for target in targets:
        if not any(matches([target], path) for path in weights):
            known = sorted({".".join(path.split(".")[-2:]) for path in weights})
            raise PlanError(
                f"target_parameters: {target!r} matches no weight that can take an adapter."
                f"{did_you_mean(target, known)} Those are: {', '.join(known)}."
            )
