import resource

import pytest

from lorapass import Plan
from lorapass.errors import RunError
from lorapass.training.run_folder import RESULT_FILES, RUN_FILES, RunFolder
from tests.cli.runs import contents
from tests.training.crashes import crash_states


def take_a_step(folder):
    folder.describe(Plan(), {}, [])
    folder.record({"step": 1})


def save_checkpoint(folder, step, content):
    folder.checkpoints.begin_draft()
    folder.checkpoints.commit_draft(step, {}, {"adapter": content}, keep=2)


def save_adapter(folder):
    for name in RESULT_FILES[:2]:
        (folder.working / name).write_text("new")


@pytest.fixture
def out(tmp_path):
    """Holds a run with a checkpoint, and a file of the user's."""
    with RunFolder(tmp_path / "out") as folder:
        for name in (*RUN_FILES, "notes.txt"):
            (folder.path / name).write_text("old")
        save_checkpoint(folder, 5, b"old")
    return folder.path


@pytest.mark.parametrize("name", RUN_FILES)
def test_any_file_of_a_run_is_protected(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(RunError, match=f"{name}.*--overwrite"), RunFolder(tmp_path):
        pass
    assert contents(tmp_path) == {name: b"old"}


def test_resuming_never_starts_afresh_over_an_adapter(tmp_path):
    (tmp_path / "adapter_model.safetensors").write_text("old")
    with pytest.raises(RunError, match="no checkpoint"), RunFolder(tmp_path, resume=True):
        pass


def test_a_run_killed_before_its_first_checkpoint_starts_afresh(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n')
    with RunFolder(tmp_path, resume=True) as folder:
        take_a_step(folder)
    assert contents(tmp_path)["metrics.jsonl"] == b'{"step": 1}\n'


def test_a_failed_replacement_leaves_the_earlier_run_and_any_adapter_of_its_own(out):
    earlier = contents(out)
    with RunFolder(out, overwrite=True) as folder:
        take_a_step(folder)
    assert contents(out) == earlier
    with RunFolder(out, overwrite=True) as folder:
        take_a_step(folder)
        save_adapter(folder)
    assert earlier.items() <= contents(out).items()
    assert contents(out)["unfinished-run/adapter_model.safetensors"] == b"new"


def test_a_replacement_with_a_checkpoint_outlives_a_failure_and_resumes(out):
    earlier = contents(out)
    with RunFolder(out, overwrite=True) as folder:
        take_a_step(folder)
        save_checkpoint(folder, 1, b"new")
    assert contents(out).items() > earlier.items()
    with RunFolder(out, resume=True) as folder:
        assert folder.checkpoints.newest().files == {"adapter": b"new"}


def test_a_kill_while_a_replacement_moves_in_never_mixes_two_runs(out, tmp_path):
    with RunFolder(out, overwrite=True) as folder:
        take_a_step(folder)
        save_checkpoint(folder, 1, b"new")
        save_adapter(folder)
        with crash_states(out, tmp_path) as crashed:
            folder.publish()
    finished = contents(out)
    assert [name for name, content in finished.items() if content == b"old"] == ["notes.txt"]
    assert finished["checkpoints/step-00000001/adapter"] == b"new"
    assert len(crashed) > 10
    for state in crashed:
        with RunFolder(state, resume=True) as folder:
            folder.publish()
        assert contents(state) == finished


def test_a_run_without_a_step_leaves_nothing(tmp_path):
    with RunFolder(tmp_path / "a" / "b") as folder:
        folder.describe(Plan(), {}, [])
    assert not list(tmp_path.iterdir())


def test_the_lock_is_held_from_the_start_and_freed_at_the_end(tmp_path):
    with RunFolder(tmp_path):
        for _ in range(2):
            with pytest.raises(RunError, match="in use"), RunFolder(tmp_path):
                pass
    with RunFolder(tmp_path):
        pass


def test_a_line_that_does_not_fit_leaves_no_part_of_itself(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with RunFolder(tmp_path) as folder:
        take_a_step(folder)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        try:
            with pytest.raises(RunError, match="cannot write"):
                folder.record({"step": 2})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path)["metrics.jsonl"] == b'{"step": 1}\n'
