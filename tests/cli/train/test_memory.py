"""`train` tells of a plan that will not fit before it loads weights, and `plan` finds one."""

import pytest

import lorapass
from lorapass.config.plan_file import read_plan
from lorapass.training.checks import memory
from tests.support.checkpoints import SUMS, write_rows


class LoadedError(Exception):
    pass


@pytest.fixture
def notices_until_loading(cli, checkpoint, rows, tmp_path, monkeypatch, notices):
    def load(*args, **kwargs):
        raise LoadedError

    def train():
        monkeypatch.setitem(vars(lorapass), "load", load)
        with pytest.raises(LoadedError):
            cli("train", "--model", checkpoint, "--data", rows, "--out", tmp_path / "run")
        return "\n".join(notices())

    return train


def test_a_run_that_will_not_fit_is_warned_of(notices_until_loading, monkeypatch):
    monkeypatch.setenv("LORAPASS_MEMORY", "1MiB")
    told = notices_until_loading()
    assert "will probably not fit in memory at " in told
    assert "rows.jsonl, row 8" in told
    assert "each rank has 1.0 MiB" in told


@pytest.mark.usefixtures("without_weights")
def test_a_long_row_that_will_not_fit_is_refused_by_name(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda ranks: 2**20)
    rows = write_rows(tmp_path / "rows.jsonl", [*SUMS[:2], {"question": "?", "answer": "1" * 1500}])
    train = ("train", "--model", checkpoint, "--data", rows, "--out", tmp_path / "run")
    result = cli(*train)
    assert (result.exit_code, f"Error: {rows}, row 3 (line 3) is" in result.stderr) == (2, True)
    insisting = result.stderr.rstrip(".\n").split()[-2:]
    with pytest.raises(pytest.fail.Exception, match="weights were loaded"):
        cli(*train, *insisting)


def test_a_run_with_room_is_not_even_traced(notices_until_loading, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda ranks: 2**32)
    monkeypatch.setattr(memory, "PlanEvaluator", lambda *_, **__: pytest.fail("it was estimated"))
    assert "not fit" not in notices_until_loading()


def test_plan_prints_a_plan_file_and_keeps_the_flags(cli, checkpoint, tmp_path):
    result = cli("plan", checkpoint, "--ranks", 2, "--memory", "1GiB", "--tp", 1, "--rank", 3)
    (tmp_path / "plan.toml").write_text(result.stdout)
    plan = read_plan(tmp_path / "plan.toml")
    assert (plan.world_size, plan.tp, plan.rank) == (2, 1, 3)
