"""Private names of torch and transformers stay in the modules that are meant for them.

import-linter checks the layers (pyproject.toml), but sees another package only as a whole.
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# Which modules may use the names that match.
OWNERS = {
    r"torch(\.\w+)*\._(?!_)": (
        "runtime/torch_internals.py",
        "lorapass/capture/dynamo/",
        "lorapass/capture/graph_modules/",
    ),
    # Whatever lies below transformers' top level may change in any release.
    r"transformers\.(_(?!_)|[a-z_]+\.\w)(?<!logging\.\w)": (
        "lorapass/pretrained/",
        "lorapass/integrations/",
        "lorapass/capture/transformers_calls.py",
    ),
    r"torch\.fx\b": ("passes/", "lorapass/"),
}


def dotted_names(source):
    """What is imported, also inside functions, and what is reached through an imported name."""
    nodes, origins = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield prefix + alias.name
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                origins[alias.asname or name] = prefix + name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in origins:
                yield f"{origins[first]}.{rest}"


def misplaced_names(path, source):
    return {
        name
        for name in dotted_names(source)
        for pattern, owners in OWNERS.items()
        if re.match(pattern, name) and not path.startswith(owners)
    }


def test_each_private_name_is_in_a_module_meant_for_it():
    files = [
        path for top in ("lorapass", "passes", "runtime") for path in (ROOT / top).rglob("*.py")
    ]
    assert len(files) > 100
    sources = {path.resolve().relative_to(ROOT).as_posix(): path.read_bytes() for path in files}
    found = {path: misplaced_names(path, source) for path, source in sources.items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("runtime/new.py", "from torch import fx"),
        ("passes/new.py", "import torch\ntorch._C"),
        ("passes/new.py", "from torch import nn\nnn.modules.module._global_forward_hooks"),
        ("lorapass/new.py", "def f():\n    from torch.utils._pytree import tree_map"),
        ("lorapass/new.py", "from transformers.modeling_utils import load_state_dict"),
    ],
)
def test_a_misplaced_name_is_found(path, source):
    assert len(misplaced_names(path, source)) == 1
