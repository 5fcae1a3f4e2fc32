"""The graph as text, and what a pass changed in it."""

import difflib
from collections.abc import Iterable, Mapping

from lorapass.errors import PlanError, did_you_mean

NO_GRAPH = "No graph was traced: see what is skipped."


def graph_text(graphs: Mapping[str, str], name: str | None) -> str:
    """The graph before and after the pass `name`, or else after every pass."""
    if not graphs:
        return NO_GRAPH
    if name is None:
        return "\n\n".join(f"== after {step} ==\n{text}" for step, text in graphs.items())
    before = pass_before(graphs, name)
    after = f"== after {name} ==\n{graphs[name]}"
    return after if before is None else f"== before {name} ==\n{graphs[before]}\n\n{after}"


def diff_text(graphs: Mapping[str, str], name: str | None) -> str:
    """What the pass `name` changed, or else what each did, as a unified diff."""
    if not graphs:
        return NO_GRAPH
    return "\n\n".join(
        _diff(graphs, step) for step in (list(graphs)[1:] if name is None else [name])
    )


def pass_before(passes: Iterable[str], name: str) -> str | None:
    """The pass before this one, or None for the trace. A name that is no pass is refused."""
    names = list(passes)
    if name not in names:
        raise PlanError(
            f"there is no pass {name!r}.{did_you_mean(name, names)} "
            f"The passes are: {', '.join(names)}."
        )
    return names[names.index(name) - 1] if name != names[0] else None


def _diff(graphs: Mapping[str, str], name: str) -> str:
    before = pass_before(graphs, name)
    old, new = graphs[before].splitlines() if before else [], graphs[name].splitlines()
    lines = difflib.unified_diff(old, new, f"before {name}", f"after {name}", lineterm="")
    return "\n".join(lines) or f"{name} changed nothing."
