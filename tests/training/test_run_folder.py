import errno

import pytest

from lorapass import Plan
from lorapass.errors import RunError
from lorapass.training.run_folder import RUN_FILES, RunFolder


def contents(folder):
    return {path.name: path.is_file() and path.read_text() for path in folder.iterdir()}


def save(folder):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (folder / name).write_text("new")


def take_a_step(folder):
    folder.describe(Plan(), {})
    folder.record({"step": 1})


@pytest.fixture
def earlier(tmp_path):
    for name in (*RUN_FILES, "notes.txt"):
        (tmp_path / name).write_text("old")
    return contents(tmp_path)


@pytest.mark.parametrize("name", RUN_FILES)
def test_any_file_of_a_run_is_protected(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(RunError, match=f"{name}.*--overwrite"), RunFolder(tmp_path):
        pass


def test_overwriting_waits_for_an_adapter_and_keeps_other_files(tmp_path, earlier):
    with RunFolder(tmp_path, overwrite=True) as folder:
        take_a_step(folder)
        assert contents(tmp_path).items() >= earlier.items()
        folder.publish(save)
    assert contents(tmp_path).keys() == earlier.keys()
    assert [name for name, text in contents(tmp_path).items() if text == "old"] == ["notes.txt"]


def test_a_failed_save_leaves_the_earlier_run(tmp_path, earlier):
    def fill_the_disk(folder):
        (folder / "adapter_config.json").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunError, match="No space"), RunFolder(tmp_path, overwrite=True) as folder:
        take_a_step(folder)
        folder.publish(fill_the_disk)
    assert contents(tmp_path) == earlier


def test_a_run_without_a_step_leaves_nothing(tmp_path):
    with RunFolder(tmp_path / "a" / "b") as folder:
        folder.describe(Plan(), {})
    assert contents(tmp_path) == {}


def test_of_two_runs_that_start_together_the_second_is_refused(tmp_path):
    with RunFolder(tmp_path) as first, RunFolder(tmp_path) as second:
        take_a_step(first)
        with pytest.raises(RunError, match="already exists"):
            take_a_step(second)
    assert contents(tmp_path)["metrics.jsonl"] == '{"step": 1}\n'
