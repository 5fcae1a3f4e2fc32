"""Which version of lorapass this is."""

import importlib.metadata
import tomllib
from pathlib import Path

_PROJECT_FILE = Path(__file__).parents[1] / "pyproject.toml"


def version() -> str:
    """That of the install, or of a source tree that runs without one."""
    try:
        return importlib.metadata.version("lorapass")
    except importlib.metadata.PackageNotFoundError:
        pass
    try:
        project = tomllib.loads(_PROJECT_FILE.read_text("utf-8"))["project"]
        return project["version"] if project["name"] == "lorapass" else "unknown"
    except (OSError, ValueError, KeyError):
        return "unknown"
