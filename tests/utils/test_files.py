"""What is on disk before a folder gets its name."""

import errno
import os
import stat

import pytest

from lorapass.utils.files import draft_folder

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows syncs no folder")


def test_every_file_is_synced_before_the_folder_appears(tmp_path, monkeypatch):
    out, synced = tmp_path / "out", {}
    monkeypatch.setattr(os, "fsync", lambda fd: synced.update({os.fstat(fd).st_ino: out.exists()}))
    with draft_folder(out) as draft:
        (draft / "nested").mkdir()
        for name in ("weights", "nested/template"):
            (draft / name).write_text(name)
    before = {path.stat().st_ino: False for path in (out, *out.rglob("*"))}
    assert synced == {**before, tmp_path.stat().st_ino: True}


def failing_for_folders(number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    return fsync


def test_a_file_system_that_syncs_no_folder_is_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_for_folders(errno.EINVAL))
    with draft_folder(tmp_path / "out") as draft:
        (draft / "file").write_text("whole")
    assert (tmp_path / "out/file").read_text() == "whole"


def test_a_sync_that_fails_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_for_folders(errno.EIO))
    with pytest.raises(OSError, match="Input/output"), draft_folder(tmp_path / "out") as draft:
        (draft / "file").write_text("whole")
    assert not list(tmp_path.iterdir())
