"""What `train` shows while it traces."""

from pathlib import Path

from lorapass.cli import progress


def test_a_trace_is_told_once_in_a_step_and_left_out_of_the_time_left(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.showing_progress(Path("run")) as observer:
        observer.started(steps=13, done=0, evaluation="")
        for step, traces in enumerate([1, 0, 2], start=1):
            for _ in range(traces):
                observer.trace_started()
                now[0] += 100
                observer.trace_ended()
            now[0] += 2
            observer.stepped({"step": step, "loss": 1.0, "tokens_per_s": 1.0})
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[0] for line in lines] == ["tracing", "step", "step", "tracing", "step"]
    assert lines[-1].endswith("0:00:20 left")
