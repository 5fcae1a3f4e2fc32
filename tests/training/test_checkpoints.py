import json

import pytest

from lorapass.errors import RunError
from lorapass.training.checkpoint.checkpoints import MANIFEST_FILE, Checkpoints
from tests.training.crashes import crash_states


def files_of(step):
    return {"adapter": b"adapter %d" % step, "optimizer": b"optimizer %d" % step}


def save(checkpoints, step, keep=2):
    files = files_of(step)
    (checkpoints.begin_draft() / "adapter").write_bytes(files.pop("adapter"))
    checkpoints.commit_draft(step, {"dropout_steps": step}, files, keep)


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    for step in (1, 2, 3):
        save(checkpoints, step)
    return checkpoints


def test_the_newest_are_kept_and_other_files_left_alone(checkpoints):
    (checkpoints.folder / "step-5").mkdir()
    save(checkpoints, 10**8)
    assert checkpoints.steps() == [3, 10**8]
    assert checkpoints.newest().files == files_of(10**8)
    checkpoints.discard_all()
    assert [path.name for path in checkpoints.folder.iterdir()] == ["step-5"]


def test_a_kill_at_any_point_of_a_save_leaves_only_whole_checkpoints(
    checkpoints, tmp_path, notices
):
    with crash_states(checkpoints.folder, tmp_path) as folders:
        save(checkpoints, 4, keep=1)
    found = []
    for crashed in map(Checkpoints, folders):
        newest = crashed.newest()
        assert newest.files == files_of(newest.step)
        assert all(len(list(crashed.path(step).iterdir())) == 3 for step in crashed.steps())
        found.append(newest.step)
        save(crashed, newest.step + 1)
        assert not list(crashed.folder.glob(".*"))
    assert set(found) == {3, 4}
    assert not notices()


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("adapter", lambda old: old[:-1], "adapter does not match its checksum"),
        ("optimizer", None, "optimizer cannot be read"),
        (MANIFEST_FILE, None, "checkpoint.json cannot be read"),
        (MANIFEST_FILE, lambda old: old[:40], "not valid JSON"),
        (MANIFEST_FILE, lambda old: b"[" * 10**5, "not valid JSON"),
        (MANIFEST_FILE, lambda old: b"[]", "no format_version"),
        (MANIFEST_FILE, lambda old: old.replace(b'_steps": 3', b'_steps": 7'), "checksum"),
    ],
)
def test_damage_is_named_and_passed_over(checkpoints, notices, name, change, reason):
    path = checkpoints.path(3) / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    assert checkpoints.newest().files == files_of(2)
    assert reason in notices()[0]


def test_a_renamed_checkpoint_is_not_taken_for_a_later_one(checkpoints):
    checkpoints.path(2).rename(checkpoints.path(9))
    assert checkpoints.newest().step == 3


def test_with_all_damaged_nothing_starts_afresh(checkpoints):
    for step in checkpoints.steps():
        (checkpoints.path(step) / "adapter").unlink()
    with pytest.raises(RunError, match="every checkpoint"):
        checkpoints.newest()


def test_a_newer_format_is_refused_not_passed_over(checkpoints):
    (checkpoints.path(3) / MANIFEST_FILE).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(RunError, match=r"format_version 2.*Upgrade"):
        checkpoints.newest()
