"""`--eval-fraction`, `--keep-best`, `--patience` and `--sample-prompts`."""

import json
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import lorapass
from lorapass.api.generate import Answerer
from lorapass.cli import main
from lorapass.training.settings import TrainingSettings
from tests.cli.runs import (
    adapter_of,
    contents,
    curve_of,
    forked,
    forked_ranks,
    metrics_of,
    statuses_of,
    steps_in,
    with_flags,
)
from tests.cli.train.test_objectives import DATA, REWARDS
from tests.support.checkpoints import SUMS, save_checkpoint, write_rows

pytestmark = pytest.mark.usefixtures("untraced")

EVERY_STEP = ("--save-every", 1, "--keep-checkpoints", 1000)
WATCHED = ("--keep-best", "--patience", 2)
# A rate that rises until the model gets worse. From step 5 on, it magnifies rounding.
RISING = ("--steps", 12, "--warmup", 12, "--lr", 0.4, "--precision", "fp32")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    file = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    file.write_text("What is 9 + 9?\nHello\n")
    return file


@pytest.fixture(scope="module")
def command(checkpoint, rows):
    train = ("train", "--model", checkpoint, "--data", rows, *RISING, *EVERY_STEP)
    return *train, "--dropout", 0.1, "--eval-fraction", 0.3, "--eval-every", 1


@pytest.fixture(scope="module")
def sampling(prompts):
    return "--sample-prompts", prompts, "--max-new-tokens", 3


@pytest.fixture
def watched(cli, command, sampling, tmp_path):
    result = cli(*command, *WATCHED, *sampling, "--out", tmp_path / "watched")
    assert result.exit_code == 0, result.stderr
    return tmp_path / "watched", result


def samples_of(run):
    return [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]


def result_of(run):
    return adapter_of(run), curve_of(run), samples_of(run)


def step_folder(run, step):
    return run / "checkpoints" / f"step-{step:08d}"


def best_and_last(run, patience, score=lambda line: line["eval_loss"]):
    """By the metrics alone: the best step, and the one after which patience has run out."""
    lines = [line for line in metrics_of(run) if "eval_loss" in line]
    for count in range(1, len(lines) + 1):
        best = min(lines[:count], key=score)
        if count - 1 - lines.index(best) == patience:
            break
    return best["step"], lines[count - 1]["step"]


def killed_after(step, run, copy):
    """The folder as a kill leaves it, with later lines than its last checkpoint has."""
    shutil.copytree(run, copy)
    for later in range(step + 1, steps_in(run) + 1):
        shutil.rmtree(step_folder(copy, later))
    (copy / "adapter_model.safetensors").unlink()
    return copy


def test_the_best_adapter_is_kept_and_nothing_changes_the_training(
    cli, command, watched, prompts, tmp_path
):
    (run, result), plain = watched, tmp_path / "plain"
    cli(*command, "--out", plain)
    best, last = best_and_last(plain, 2)
    assert 1 < best < last < 12
    assert curve_of(run) == curve_of(plain)[:last]
    assert adapter_of(run) == adapter_of(step_folder(plain, best))
    assert f"after step {best} of 12" in result.stdout
    assert f"Stopped after step {last}" in result.stderr
    assert f"after step {best} |" in (run / "README.md").read_text()
    record = json.loads((run / "training.json").read_text())
    assert (record["kept_step"], record["rows"]) == (best, 7)

    answers = cli("generate", "--adapter", run, "--prompts", prompts, "--max-new-tokens", 3).stdout
    wanted = [{"step": best, **json.loads(line)} for line in answers.splitlines()]
    assert [line for line in samples_of(run) if line["step"] == best] == wanted
    assert [line["step"] for line in samples_of(run)] == sorted([*range(1, last + 1)] * 2)


def test_a_resumed_run_remembers_its_best_and_its_patience(
    cli, command, sampling, watched, tmp_path, monkeypatch
):
    run, train = watched[0], (*command, *WATCHED, *sampling, "--resume", "--out")
    for step in (steps_in(run) - 1, steps_in(run)):
        copy = killed_after(step, run, tmp_path / str(step))
        assert cli(*train, copy).exit_code == 0
        assert result_of(copy) == result_of(run)
    refused = cli(*train, copy, "--eval-fraction", 0.5)
    assert "--eval-fraction is 0.5, but 0.3 in the checkpoint" in refused.stderr

    def stopping(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return answers(*arguments)

    answers, copy = Answerer.answers, killed_after(steps_in(run) - 1, run, tmp_path / "stopped")
    (copy / "samples.jsonl").write_text("".join(f"{json.dumps(s)}\n" for s in samples_of(run)[:-4]))
    with monkeypatch.context() as patch:
        patch.setattr(Answerer, "answers", stopping)
        assert cli(*train, copy).exit_code == 143
    assert cli(*train, copy).exit_code == 0
    assert result_of(copy) == result_of(run)


def scale_losses(monkeypatch, function, *factors):
    """Each call of `lorapass.step` or `lorapass.evaluate` gives its loss times the next factor."""
    real, left = getattr(lorapass, function), iter(factors)
    monkeypatch.setitem(vars(lorapass), function, lambda *given: real(*given) * next(left))


def test_a_run_that_diverges_saves_its_best(cli, command, tmp_path, monkeypatch):
    scale_losses(monkeypatch, "evaluate", 1, 100, math.nan)
    result = cli(*command, "--keep-best", "--out", tmp_path)
    assert (result.exit_code, result.stdout, steps_in(tmp_path)) == (2, "", 2)
    assert "NaN at step 3" in result.stderr and f"of step 1, to {tmp_path}." in result.stderr
    assert adapter_of(tmp_path) == adapter_of(step_folder(tmp_path, 1))
    assert json.loads((tmp_path / "training.json").read_text())["kept_step"] == 1
    assert "the adapter of step 1," in (tmp_path / "README.md").read_text()


def test_an_update_that_overflows_costs_no_best_adapter(cli, command, tmp_path, monkeypatch):
    def rate(settings, step, steps):
        return 1e-3 if step < 3 else 1e300

    monkeypatch.setattr(TrainingSettings, "learning_rate", rate)
    result = cli(*command, "--eval-every", 2, "--keep-best", "--out", tmp_path)
    assert result.exit_code == 2 and "infinite after step 3" in result.stderr
    assert adapter_of(tmp_path) == adapter_of(step_folder(tmp_path, 2))


def test_a_run_that_diverges_replaces_no_other(cli, checkpoint, rows, tmp_path, monkeypatch):
    train = ("train", "--model", checkpoint, "--data", rows, "--steps", 2, "--eval-fraction", 0.3)
    train += ("--lr-schedule", "constant", "--keep-best", "--overwrite", "--out", tmp_path)
    assert cli(*train, "--steps", 1).exit_code == 0
    earlier = contents(tmp_path)
    scale_losses(monkeypatch, "step", 1, math.nan)
    assert f"of step 1, to {tmp_path / 'unfinished-run'}" in cli(*train).stderr
    assert earlier.items() <= contents(tmp_path).items()
    assert adapter_of(tmp_path / "unfinished-run") == adapter_of(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--tp 2", "--pp 2"])
def test_ranks_that_diverge_save_their_best(command, layout, tmp_path):
    model, run = save_checkpoint(tmp_path / "model", num_hidden_layers=2), tmp_path / "run"
    train = (*command, "--model", model, "--keep-best", "--lr", 1e-3, "--warmup", 0)
    train += ("--weight-decay", 1e9, "--out", run, *layout.split())
    with forked_ranks(*train, ranks=2, logs=tmp_path) as each:
        assert statuses_of(each) == [2, 2], (tmp_path / "0.log").read_text()
    best, _ = best_and_last(run, None)
    assert adapter_of(run) == adapter_of(step_folder(run, best))


def test_patience_alone_evaluates_by_itself_and_keeps_its_rows(cli, checkpoint, rows, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", [{"text": "Hello there"}])
    train = ("train", "--model", checkpoint, "--data", rows, *RISING, *EVERY_STEP, "--resume")
    train += ("--patience", 1, "--out", (run := tmp_path / "run"))
    result = cli(*train, "--eval-data", other)
    best, last = best_and_last(run, 1)
    assert [line["step"] for line in metrics_of(run) if "eval_loss" in line][:2] == [2, 4]
    assert (steps_in(run), adapter_of(run)) == (last, adapter_of(step_folder(run, last)))
    assert f"The best evaluation was after step {best};" in result.stderr
    assert "the rows to evaluate on give other tokens" in cli(*train, "--eval-data", rows).stderr


def test_only_a_runs_own_samples_are_replaced(cli, checkpoint, rows, sampling, tmp_path):
    train = ("train", "--model", checkpoint, "--data", rows, "--steps", 1, "--overwrite")
    train += ("--out", tmp_path)
    assert cli(*train, *sampling, "--eval-every", 1).exit_code == 0
    assert len(samples_of(tmp_path)) == 2
    assert cli(*train).exit_code == 0
    assert not (tmp_path / "samples.jsonl").exists()
    theirs = write_rows(tmp_path / "samples.jsonl").read_text()
    assert "which no run has written" in cli(*train, *sampling).stderr
    assert cli(*train).exit_code == 0
    assert (tmp_path / "samples.jsonl").read_text() == theirs


def _killed_at_a_move(words, target, count):
    """Runs a command, which is killed just before it moves something to such a path once more."""
    move, moves = Path.replace, []

    def replace(source, path):
        if path.match(target):
            moves.append(path)
            if len(moves) == count:
                os.kill(os.getpid(), signal.SIGKILL)
        return move(source, path)

    Path.replace = replace
    with torch.compiler.set_stance("force_eager"):
        main(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "count"),
    [
        ("unfinished-run/samples.jsonl", 3),  # evaluated, but not answered
        (".draft/best.safetensors", 2),  # answered, in the middle of a checkpoint
        ("unfinished-run/checkpoints/step-*", 3),
        ("unfinished-run/adapter_model.safetensors", 1),  # out of patience, with nothing saved
        ("run/.finished-run", 1),  # The earlier run's checkpoints and samples are gone.
        ("run/samples.jsonl", 1),  # half moved in
        ("run/README.md", 1),
    ],
)
def test_a_run_that_replaces_another_survives_a_kill(
    cli, command, sampling, watched, tmp_path, target, count
):
    train = (*command, *WATCHED, *sampling, "--keep-checkpoints", 1, "--out", tmp_path / "run")
    assert cli(*train, "--steps", 2, "--seed", 1).exit_code == 0
    words = list(map(str, (*train, "--overwrite")))
    with forked(_killed_at_a_move, words, target, count, log=tmp_path / "log") as process:
        assert statuses_of([process]) == [-signal.SIGKILL], (tmp_path / "log").read_text()
    result = cli(*train, "--resume")
    assert result.exit_code == 0, result.stderr
    run, unbroken = tmp_path / "run", watched[0]
    assert result_of(run) == result_of(unbroken)
    assert contents(run)["README.md"] == contents(unbroken)["README.md"]
    assert {path.name for path in run.iterdir()} == {path.name for path in unbroken.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("objective", DATA)
def test_each_objective_keeps_its_best_through_a_resume(
    cli, command, sampling, objective, tmp_path
):
    (tmp_path / "rewards.py").write_text(REWARDS)
    data = write_rows(tmp_path / "rows.jsonl", DATA[objective])
    train = with_flags(command, "--data", data, "--objective", objective, *WATCHED, *sampling)
    train += ("--reward", f"{tmp_path}/rewards.py:letters") * (objective == "grpo")
    result = cli(*train, "--out", run := tmp_path / "run")
    assert result.exit_code == 0, result.stderr
    score = (lambda m: -m["eval_reward"]) if objective == "grpo" else (lambda m: m["eval_loss"])
    best, last = best_and_last(run, 2, score)
    assert (steps_in(run), adapter_of(run)) == (last, adapter_of(step_folder(run, best)))
    copy = killed_after(last - 1, run, tmp_path / "copy")
    assert cli(*train, "--out", copy, "--resume").exit_code == 0
    assert result_of(copy) == result_of(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, "--tp 2 --sp"), (2, "--pp 2 --microbatches 2"), (2, "--dp 2"), (4, "--pp 2 --dp 2")],
)
def test_ranks_keep_the_best_and_answer_as_one_process_does(
    cli, command, sampling, ranks, layout, tmp_path
):
    model = save_checkpoint(tmp_path / "model", num_hidden_layers=2)
    system = [row | {"system": "Be brief."} for row in SUMS]
    data = write_rows(tmp_path / "rows.jsonl", system)
    train = with_flags(command, "--data", data, "--model", model, *sampling, "--resume")
    train += WATCHED
    cli(*train, "--out", alone := tmp_path / "alone")
    best, last = best_and_last(alone, 2)
    assert last == best + 2

    def train_on_ranks(out):
        with forked_ranks(
            *train, *layout.split(), "--out", out, ranks=ranks, logs=tmp_path
        ) as each:
            assert statuses_of(each) == [0] * ranks, (tmp_path / "0.log").read_text()
        return out

    run = train_on_ranks(tmp_path / "run")
    assert "the batch runs whole" not in (tmp_path / "0.log").read_text()
    assert adapter_of(run) == adapter_of(step_folder(run, best))
    assert samples_of(run) == samples_of(alone)
    for line, wanted in zip(curve_of(run), curve_of(alone), strict=True):
        assert line == pytest.approx(wanted, rel=1e-3)
    assert result_of(train_on_ranks(killed_after(last - 1, run, tmp_path / "copy"))) == result_of(
        run
    )
