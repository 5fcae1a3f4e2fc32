"""What becomes of an empty folder that is named for a result."""

import os
from pathlib import Path

import pytest

from lorapass.errors import RunError
from lorapass.export.new_folder import new_folder


def test_a_private_folder_stays_private(tmp_path):
    (out := tmp_path / "out").mkdir(0o700)
    with new_folder(out) as draft:
        (draft / "file").touch()
    assert (out / "file").exists() and out.stat().st_mode & 0o777 == 0o700


def test_a_mount_point_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", tmp_path.resolve().__eq__)
    with pytest.raises(RunError, match="mount point"), new_folder(tmp_path):
        pytest.fail("the block ran")


def test_the_current_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RunError, match="the current folder"), new_folder(Path()):
        pytest.fail("the block ran")
