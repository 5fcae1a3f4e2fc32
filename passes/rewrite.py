"""Rules, and the driver that rewrites what their patterns match.

A whole pass may be no more than this:

    swiglu = op("silu", capture("gate")).used_once() * capture("up")

    def fuse(match: Match) -> fx.Node:
        return insert(match.root, MySwiglu(), match.gate, match.up)

    fuse_swiglu = RulePass("fuse-swiglu", [Rule(swiglu, fuse)])
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.analysis.aliasing import has_result_between
from lorapass.passes.ir.edit import erase_unused, replace
from lorapass.passes.ir.ops import has_trait, op_of
from lorapass.passes.ir.program import Pass, Program
from lorapass.passes.ir.values import types_in
from lorapass.passes.pattern import Match, Pattern, switches_mode
from lorapass.runtime.core.traits import Trait

_EFFECTS = Trait.IN_PLACE | Trait.WRITES_ANY | Trait.MODE_SWITCH | Trait.RANDOM


def fusion_hazard(match: Match) -> str | None:
    """Why one op on the match's inputs, in its root's place, could differ from its steps."""
    if any(each.mutated for node in (*match.steps, *match.inputs) for each in types_in(node)):
        return "one of its tensors is changed in place"
    if has_result_between(match.inputs, match.root):
        return "one of its steps is returned"
    if switches_mode(min(match.steps, default=match.root), match.root):
        return "the gradient or autocast mode changes between its steps"
    return None


@dataclass(frozen=True)
class Rule:
    """A pattern, and what to put in its place.

    Args:
        pattern: What to look for.
        rewrite: Inserts nodes before `match.root`, and returns the one that replaces it. It may
            also change the root and return that, or change nothing and return None.
        hazard: Gives the reason to leave a match alone, which is reported as a skip. Pass None
            where the pattern or the rewrite makes its own checks.

    Example:
        Rule(op("relu", capture("x")) ** 2, lambda m: insert(m.root, SquaredRelu(), m.x))
    """

    pattern: Pattern
    rewrite: Callable[[Match], fx.Node | None]
    hazard: Callable[[Match], str | None] | None = fusion_hazard


def apply_rules(program: Program, rules: Sequence[Rule], by: Pass) -> list[Match]:
    """Rewrite each node, from first to last, by the first rule that takes it. Returns the matches.

    A later match sees the earlier rewrites. The replaced steps stay in the graph for any other
    reader, until `erase_unused`. Skips are reported as those of the pass `by`.
    """
    index = _RuleIndex(rules)
    nodes = (node for node in program.nodes if not node._erased)
    tried = (_rewrite(program, node, index.rules_for(node), by) for node in nodes)
    return [match for match in tried if match is not None]


class _RuleIndex:
    """The rules that may fit a node, found once for all nodes with its target and its op."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        # By ids, as an op is slow to hash. Each entry holds its target, so that no id is reused.
        self._found: dict[tuple[int, int], tuple[Any, list[Rule]]] = {}

    def rules_for(self, node: fx.Node) -> Sequence[Rule]:
        target = node.target if callable(node.target) else None
        if (key := (id(target), id(op_of(node)))) not in self._found:
            self._found[key] = target, [r for r in self._rules if r.pattern.may_fit(node)]
        return self._found[key][1]


def _rewrite(program: Program, node: fx.Node, rules: Sequence[Rule], by: Pass) -> Match | None:
    for rule in rules:
        for match in rule.pattern.matches(node):
            if rule.hazard is not None and (reason := rule.hazard(match)):
                program.skip(node.name, by, f"it is not fused, which is slower, as {reason}")
            elif (new := rule.rewrite(match)) is not None:
                if new is not node:
                    replace(node, new)
                return match
    return None


@dataclass(frozen=True)
class RulePass:
    """A pass that applies its `rules` once, and erases the replaced steps that nothing reads.

    Args:
        name: What reports, errors and `--graph` call it.
        rules: Tried in this order at each node.

    Example:
        RulePass("fuse-swiglu", [Rule(swiglu, fuse)]).apply(program)
    """

    name: str
    rules: Sequence[Rule]

    def apply(self, program: Program) -> None:
        if matches := apply_rules(program, self.rules, self):
            # The new op stands for these, so they go even if nothing declares them pure.
            steps = {step for match in matches for step in match.steps}
            erase_unused(program, also=lambda node: node in steps and not has_trait(node, _EFFECTS))
