"""What `inspect` returns."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorapass.compiler.decide import Decisions, SiteDecision
from lorapass.errors import PlanError, did_you_mean
from lorapass.passes.ir import Skip

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report:
    """`graphs` has the text of the graph as traced (`"trace"`) and after each pass."""

    model: str
    kernel: str
    decisions: Decisions
    skipped: Sequence[Skip]
    fused: Sequence[Sequence[str]]
    graphs: Mapping[str, str]

    @property
    def pass_names(self) -> tuple[str, ...]:
        return tuple(self.graphs)[1:]

    def graph_text(self, name: str | None = None) -> str:
        """The graph before and after one pass or, by default, as traced and after each."""
        if not self.graphs:
            return "No graph was traced: see what is skipped."
        if name is None:
            return "\n\n".join(f"== after {n} ==\n{text}" for n, text in self.graphs.items())
        if name not in self.pass_names:
            raise PlanError(
                f"there is no pass {name!r}.{did_you_mean(name, self.pass_names)} "
                f"The passes are: {', '.join(self.pass_names)}."
            )
        before = list(self.graphs.values())[self.pass_names.index(name)]
        return f"== before {name} ==\n{before}\n\n== after {name} ==\n{self.graphs[name]}"

    def to_dict(self) -> dict[str, Any]:
        plan = dataclasses.asdict(self.decisions.plan)
        return {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "plan": {k: list(v) if isinstance(v, tuple) else v for k, v in plan.items()},
            "kernel": self.kernel,
            "sites": [_site_dict(site) for site in self.decisions.sites],
            "fused": [list(group) for group in self.fused],
            "skipped": [{"name": s.name, "pass": s.by, "reason": s.reason} for s in self.skipped],
            "passes": [{"name": name, "ops": _ops(text)} for name, text in self.graphs.items()],
        }

    def __str__(self) -> str:
        sites = self.decisions.sites
        trained = sum(site.rank * sum(site.site.shape) for site in sites)
        sections = [
            f"{_printable(self.model)}: {len(sites)} linears, {trained:,} adapter parameters",
            self.kernel,
            _table(("site", "out x in", "format", "rank"), map(_site_row, sites)),
            _table(("run as one op",), ((" + ".join(group),) for group in self.fused)),
            _table(("skipped", "by", "reason"), map(dataclasses.astuple, self.skipped)),
            _table(("pass", "ops after"), ((n, str(_ops(t))) for n, t in self.graphs.items())),
        ]
        return "\n".join(section for section in sections if section)

    __repr__ = __str__


def _site_dict(decision: SiteDecision) -> dict[str, Any]:
    format = decision.site.format
    return {
        "name": decision.name,
        "format": format.quant,
        "rank": decision.rank,
        "shard": None,
        "stage": 0,
        "shape": [format.rows, format.cols],
    }


def _site_row(decision: SiteDecision) -> tuple[str, ...]:
    format = decision.site.format
    return decision.name, f"{format.rows} x {format.cols}", format.quant, str(decision.rank or "-")


def _ops(graph: str) -> int:
    return graph.count(" = ")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Rows that differ only in a layer's number are folded into one, with their count."""
    rows = [tuple(map(_printable, row)) for row in rows]
    folded = [(re.sub(r"(?<![^. ])\d+(?![^. ])", "*", row[0]), *row[1:]) for row in rows]
    counts, first = Counter(folded), dict(zip(reversed(folded), reversed(rows), strict=True))
    body = [(f"{row[0]} (x{n})", *row[1:]) if n > 1 else first[row] for row, n in counts.items()]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *body])
    return "\n" + "\n".join(lines) if body else ""


def _printable(text: str) -> str:
    """Names come from models, and must not steer a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
