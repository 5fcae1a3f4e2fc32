"""What `runtime/` and `passes/` may import."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ("lorapass.errors", "lorapass.notices", "lorapass.runtime")
ALLOWED = {"runtime": SHARED, "passes": (*SHARED, "lorapass.passes")}
# Under their folders' own names, the layers would be imported a second time.
BARRED_TO_BOTH = ("lorapass", "passes", "runtime", "torch.optim", "transformers", "peft")
BARRED = {"runtime": (*BARRED_TO_BOTH, "torch.fx"), "passes": BARRED_TO_BOTH}


def imported_names(source):
    """Also those inside functions, and modules reached as `torch.name`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "torch":
            yield f"torch.{node.attr}"


def is_within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def breaches(layer, source):
    return [
        name
        for name in imported_names(source)
        if name.startswith(".")
        or (is_within(name, BARRED[layer]) and not is_within(name, ALLOWED[layer]))
    ]


@pytest.mark.parametrize("layer", ALLOWED)
def test_no_import_runs_against_the_layers(layer):
    paths = sorted((ROOT / layer).rglob("*.py"))
    assert paths
    found = [(path, name) for path in paths for name in breaches(layer, path.read_bytes())]
    assert found == []


@pytest.mark.parametrize(
    ("layer", "source"),
    [
        ("runtime", "from torch import fx"),
        ("runtime", "import torch\ntorch.fx.Node"),
        ("runtime", "from lorapass.passes.ir.program import Program"),
        ("runtime", "from ..plan import Plan"),
        ("passes", "import lorapass"),
        ("passes", "def f():\n    from lorapass.training import loop"),
    ],
)
def test_a_breach_is_found(layer, source):
    assert len(breaches(layer, source)) == 1
