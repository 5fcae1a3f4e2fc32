"""A user's choice of passes, `passes=`, and the lists that are refused."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.errors import PassError, PlanError
from lorapass.passes.ir.ops import is_checkpoint
from lorapass.passes.ir.program import Pass, Program

_EXAMPLE = "such as passes=lambda standard: [*standard, MyPass()]"
_RETURN_COPIES = (
    "shard-regions", "fuse-loss", "split-sequence", "widen-activations", "narrow-interiors",
)  # fmt: skip
# Leaving out a standard pass only costs time or memory, but for these. By its name: the passes that
# are wrong without it (None if it is always needed), and what would go wrong.
_NEEDED_BY: dict[str, tuple[Sequence[str] | None, str]] = {
    "rejoin-results": (_RETURN_COPIES, "hooks on returned tensors would miss their gradients"),
    "cut-stages": (None, "with pp, a rank has only the weights of its own stages"),
    "scale-gradients": (["lower-linears"], "small gradients would vanish in fp16"),
}


@dataclass(frozen=True)
class UserPass:
    """A pass that `passes=` has added to the list. It is named if it or a later pass fails."""

    inner: Pass

    @property
    def name(self) -> str:
        return self.inner.name

    def apply(self, program: Program) -> None:
        result = self.inner.apply(program)  # type: ignore[func-returns-value]
        is_another = all(result is not own for own in (program, program.module, program.graph))
        if is_another and isinstance(result, Program | fx.GraphModule | fx.Graph):
            raise TypeError(f"apply returned a new {type(result).__name__}, but must work in place")


def select_passes(standard: Sequence[Pass], selector: Any) -> list[Pass]:
    """The list that a user's function makes of the `standard` one, once it is known to be sound.

    A pass that has the name of a standard one counts as that one, so it may wrap or replace it.
    """
    if not callable(selector):
        raise PlanError(
            "passes= must be a function from the standard list of passes to the list to run, "
            f"{_EXAMPLE}, not a {type(selector).__name__}"
        )
    try:
        result = selector(list(standard))
        is_list = isinstance(result, Iterable) and not isinstance(result, str)
        chosen = list(result) if is_list else None
    except Exception as error:
        raise PassError(f"the function given as passes= raised {error!r}") from error
    if chosen is None:
        what = "None" if result is None else f"a {type(result).__name__}"
        raise PlanError(f"passes= returned {what}, but must return the list to run, {_EXAMPLE}")
    for position, each in enumerate(chosen):
        if fault := _why_no_pass(each):
            raise PlanError(f"passes= returned a list whose item {position}, {each!r}, {fault}")
    standard_names = [each.name for each in standard]
    kept = [each.name for each in chosen if each.name in standard_names]
    _check_order(kept, standard_names)
    _check_needs(kept, standard_names)
    standard_ids = set(map(id, standard))
    return [each if id(each) in standard_ids else UserPass(each) for each in chosen]


def check_needs_of_graph(program: Program, passes: Sequence[Pass]) -> None:
    """Refuse a list that would be wrong for this graph, though it is right for others."""
    if "inline-checkpoints" in (each.name for each in passes):
        return
    if any(map(is_checkpoint, program.nodes)):
        raise PassError(
            "passes= leaves out 'inline-checkpoints', which a model with gradient checkpointing "
            "needs: backward would not repeat its random draws"
        )


def _why_no_pass(value: Any) -> str | None:
    if isinstance(value, type):
        return f"is a class: give an instance, {value.__name__}()"
    name = getattr(value, "name", None)
    if not isinstance(name, str) or not name:
        return "is no pass: it needs a `name` that is a string, and a method `apply(program)`"
    if not callable(getattr(value, "apply", None)):
        return "is no pass: it needs a method `apply(program)`"
    return None


def _check_order(kept: Sequence[str], standard: Sequence[str]) -> None:
    """Each standard pass is written for the graph that those before it leave."""
    if twice := [name for name in kept if kept.count(name) > 1]:
        raise PlanError(f"passes= has the standard pass {twice[0]!r} twice, but it can run once")
    for first, second in itertools.pairwise(kept):
        if standard.index(first) > standard.index(second):
            raise PlanError(
                f"passes= puts {first!r} before {second!r}, but the standard passes must keep "
                "their order. You may leave some out, and put your own anywhere"
            )


def _check_needs(kept: Sequence[str], standard: Sequence[str]) -> None:
    for name, (dependents, harm) in _NEEDED_BY.items():
        if name in kept or name not in standard:
            continue
        if dependents is None:
            raise PlanError(f"passes= cannot leave out {name!r}: {harm}")
        if needing := [repr(each) for each in kept if each in dependents]:
            raise PlanError(
                f"passes= cannot leave out {name!r} and keep {', '.join(needing)}: {harm}"
            )
