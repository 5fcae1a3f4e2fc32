import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Makes a copy of what the release wrote the current folder."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored"))
