"""Patterns over the IR. `passes/rewrite.py` replaces what they match.

A pattern is written like the computation that it looks for:

    gate, up = capture("gate"), capture("up")
    swiglu = op("silu", gate).used_once() * up

    if match := swiglu.match(node):
        print(match.gate, match.up)

Wherever a pattern is expected, a constant stands for itself and a list for a list or tuple of that
length. Matching backtracks: if a later part fails, an earlier part tries its next alternative.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from lorapass.errors import PassError
from lorapass.passes.ir.operands import read_operand, signature_at
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.values import tensor_inputs
from lorapass.runtime.core.op import Operand
from lorapass.runtime.core.traits import Trait

WhichOp = str | Collection[str] | Trait | Callable[..., Any]


@dataclass(frozen=True)
class Match:
    """One way in which a pattern fits a graph. `match.x` is what the name `"x"` captured.

    `root` is the value that was matched, and `steps` are the nodes that the pattern's ops matched.
    """

    root: Any
    captures: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[fx.Node, ...] = ()

    def __getattr__(self, name: str) -> Any:
        captures = vars(self).get("captures", {})
        if name not in captures:
            raise AttributeError(f"the pattern captured {sorted(captures)}, and no {name!r}")
        return captures[name]

    def get(self, name: str, default: Any = None) -> Any:
        """A capture that only some of a pattern's alternatives make."""
        return self.captures.get(name, default)

    @property
    def inputs(self) -> list[fx.Node]:
        """The nodes that the steps read from outside the match."""
        sources = (source for step in self.steps for source in step.all_input_nodes)
        return [source for source in dict.fromkeys(sources) if source not in self.steps]

    def _capturing(self, name: str, value: Any) -> "Match":
        return Match(self.root, {**self.captures, name: value}, self.steps)

    def _with_steps(self, *nodes: fx.Node) -> "Match":
        return Match(self.root, self.captures, (*self.steps, *nodes))


@dataclass(frozen=True)
class Pattern:
    """A description of a value. Make one with `op`, `capture`, `through` or `ANY`.

    `a | b` is either of two. `+`, `-`, `*`, `/` and `**` stand for those ops, and `+` and `*`
    match their operands in either order.
    """

    # Given a value and the match so far, yields each way to extend that match over the value.
    extend: Callable[[Any, Match], Iterator[Match]]
    # False for a node that cannot fit, as far as its target and its op alone tell.
    may_fit: Callable[[fx.Node], bool] = lambda node: True

    def matches(self, value: Any) -> Iterator[Match]:
        """Every way in which it fits `value`, earlier alternatives first."""
        return self.extend(value, Match(value))

    def match(self, value: Any) -> Match | None:
        """The first way in which it fits `value`, if there is one."""
        return next(self.matches(value), None)

    def named(self, name: str) -> "Pattern":
        """Capture the value. A name that is used twice must stand for the same value."""

        def extend(value: Any, match: Match) -> Iterator[Match]:
            for found in self.extend(value, match):
                if name not in found.captures:
                    yield found._capturing(name, value)
                elif _is_same(found.captures[name], value):
                    yield found

        return Pattern(extend, self.may_fit)

    def where(self, *predicates: Callable[[Any], Any]) -> "Pattern":
        """Require something of the value. The predicates see only values that fit so far."""

        def extend(value: Any, match: Match) -> Iterator[Match]:
            for found in self.extend(value, match):
                if all(predicate(value) for predicate in predicates):
                    yield found

        return Pattern(extend, self.may_fit)

    def given(self, condition: Callable[[Match], Any]) -> "Pattern":
        """Require something of this pattern's captures. `match.root` is the outermost value."""
        return Pattern(
            lambda value, match: filter(condition, self.extend(value, match)), self.may_fit
        )

    def used_once(self) -> "Pattern":
        """Require a node that only one other node reads."""
        return self.where(lambda value: only_user(value) is not None)

    def tagged(self, name: str, constant: Any) -> "Pattern":
        """Capture `constant`, to tell which alternative matched."""
        return Pattern(
            lambda value, match: (m._capturing(name, constant) for m in self.extend(value, match)),
            self.may_fit,
        )

    def __or__(self, other: Any) -> "Pattern":
        return one_of(self, other)

    def __ror__(self, other: Any) -> "Pattern":
        return one_of(other, self)

    def __add__(self, other: Any) -> "Pattern":
        return either_order("add", self, other)

    def __radd__(self, other: Any) -> "Pattern":
        return either_order("add", other, self)

    def __mul__(self, other: Any) -> "Pattern":
        return either_order("mul", self, other)

    def __rmul__(self, other: Any) -> "Pattern":
        return either_order("mul", other, self)

    def __sub__(self, other: Any) -> "Pattern":
        return op("sub", self, other)

    def __rsub__(self, other: Any) -> "Pattern":
        return op("sub", other, self)

    def __truediv__(self, other: Any) -> "Pattern":
        return op("div", self, other)

    def __rtruediv__(self, other: Any) -> "Pattern":
        return op("div", other, self)

    def __pow__(self, exponent: Any) -> "Pattern":
        return op("pow", self, exponent)

    def __neg__(self) -> "Pattern":
        return op("neg", self)


ANY = Pattern(lambda value, match: iter([match]))


def capture(name: str, *predicates: Callable[[Any], Any]) -> Pattern:
    """A pattern for any node or constant, which the match keeps under a name.

    Args:
        name: The attribute of the match. Where it is used twice, both must be the same value.
        predicates: Functions of the value, all of which must be true.

    Example:
        capture("x") * capture("scale", lambda value: isinstance(value, float))
    """
    return ANY.where(*predicates).named(name)


def op(which: WhichOp, /, *operands: Any, **named: Any) -> Pattern:
    """A pattern for a call of an op.

    Args:
        which: A name as `op_name` gives it, several names, a `Trait`, an `Op` class or a function.
        operands: Patterns for its first positional arguments. A method's `self` is the first. The
            call may have no arguments but those in the pattern, unless the last of these is `...`.
        named: Patterns for operands by their declared names. The call may give each by position
            or by keyword, and one that it leaves out has its default.

    Example:
        op("softmax", capture("scores"), dim=-1)
    """
    is_open = bool(operands) and operands[-1] is ...
    count = len(operands) - is_open
    patterns = [_as_pattern(each) for each in (*operands[:count], *named.values())]
    is_wanted = _test_for(which)

    def extend(node: Any, match: Match) -> Iterator[Match]:
        if not isinstance(node, fx.Node) or len(node.args) < count or not is_wanted(node):
            return
        signature = signature_at(node) if named else {}
        if unknown := named.keys() - signature.keys():
            if isinstance(which, Trait | set | frozenset):
                return
            known = ", ".join(signature)
            raise PassError(f"a pattern asks for {min(unknown)!r} of {node}, which has: {known}")
        declared = [signature[name] for name in named]
        if is_open or _has_no_others(node, count, declared):
            values = (*node.args[:count], *(read_operand(node, each) for each in declared))
            yield from _extend_all(patterns, values, match._with_steps(node))

    return Pattern(extend, is_wanted)


def _test_for(which: WhichOp) -> Callable[[fx.Node], bool]:
    if isinstance(which, Trait):
        return lambda node: has_trait(node, which)
    if isinstance(which, type):
        return lambda node: isinstance(node.target, which)
    if callable(which):
        return lambda node: node.target is which
    names = {which} if isinstance(which, str) else which
    return lambda node: op_name(node) in names


def _has_no_others(node: fx.Node, count: int, declared: Sequence[Operand]) -> bool:
    """Whether each argument of the call is among its first `count`, or the `declared` ones."""
    positions = {*range(count), *(each.position for each in declared)}
    takes_rest = any(each.is_variadic for each in declared)
    keywords = {keyword for each in declared for keyword in each.keywords}
    fits = takes_rest or positions.issuperset(range(len(node.args)))
    return fits and node.kwargs.keys() <= keywords


def either_order(which: WhichOp, first: Any, second: Any) -> Pattern:
    """A commutative op of two operands, such as `"maximum"`."""
    return op(which, first, second) | op(which, second, first)


def one_of(*alternatives: Any) -> Pattern:
    """Any of several patterns or constants, tried from left to right."""
    patterns = [_as_pattern(each) for each in alternatives]
    return Pattern(
        lambda value, match: (m for each in patterns for m in each.extend(value, match)),
        lambda node: any(each.may_fit(node) for each in patterns),
    )


def through(step: Pattern, inner: Any, name: str | None = None) -> Pattern:
    """A pattern for `inner` behind any number of other ops, such as casts.

    It follows each step's first tensor input, and tries the longest chain first.

    Args:
        step: A pattern for each op of the chain. What it captures is not kept.
        inner: A pattern for the value at the chain's start.
        name: Captures the chain's nodes, in the order in which they run.

    Example:
        through(op(Trait.CAST, ...), capture("x"))
    """
    pattern = _as_pattern(inner)

    def extend(value: Any, match: Match) -> Iterator[Match]:
        chain = [value]
        while step.match(chain[0]) and (sources := tensor_inputs(chain[0])):
            chain.insert(0, sources[0])
        for at, source in enumerate(chain):
            steps = tuple(chain[at + 1 :])
            for found in pattern.extend(source, match._with_steps(*steps)):
                yield found if name is None else found._capturing(name, steps)

    return Pattern(extend, lambda node: step.may_fit(node) or pattern.may_fit(node))


def only_user(value: Any) -> fx.Node | None:
    """The node that reads `value`, if exactly one does: the way to look forward from a match."""
    return next(iter(value.users)) if isinstance(value, fx.Node) and len(value.users) == 1 else None


def _as_pattern(description: Any) -> Pattern:
    if isinstance(description, Pattern):
        return description
    if not isinstance(description, list | tuple):
        return ANY.where(lambda value: _is_same(value, description))
    items = [_as_pattern(each) for each in description]

    def extend(value: Any, match: Match) -> Iterator[Match]:
        if isinstance(value, list | tuple) and len(value) == len(items):
            yield from _extend_all(items, value, match)

    return Pattern(extend)


def _is_same(first: Any, second: Any) -> bool:
    """Equality under which 2 is 2.0, but 1 is not True."""
    return isinstance(first, bool) == isinstance(second, bool) and bool(first == second)


def _extend_all(
    patterns: Sequence[Pattern], values: Sequence[Any], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for found in patterns[0].extend(values[0], match):
        yield from _extend_all(patterns[1:], values[1:], found)


def switches_mode(first: fx.Node, last: fx.Node) -> bool:
    """Whether the gradient or autocast mode changes between two nodes."""
    while first < last and not has_trait(first, Trait.MODE_SWITCH):
        first = first.next
    return first < last
