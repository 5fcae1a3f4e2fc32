"""Shows a run on stderr: a bar on a terminal, plain lines elsewhere."""

import contextlib
import datetime
import sys
import time
from collections import deque
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from lorapass.cli.terminal import say
from lorapass.training.run import Observer

_MAX_PLAIN_LINES = 200
_STEPS_IN_ESTIMATE = 50


@contextlib.contextmanager
def showing_progress() -> Iterator[Observer]:
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield _Lines()
        return
    columns = (MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False))
    # Redrawing takes the interpreter from the training thread, so it is rare.
    bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
    try:
        yield _Bar(bar)
    finally:
        if bar.live.is_started:
            bar.stop()


class _Lines(Observer):
    def __init__(self) -> None:
        self._steps = 0
        self._step_ends: deque[float] = deque(maxlen=_STEPS_IN_ESTIMATE)

    def status(self, line: str) -> None:
        say(line)

    def started(self, steps: int) -> None:
        self._steps = steps

    def stepped(self, metrics: dict[str, float]) -> None:
        step = int(metrics["step"])
        self._step_ends.append(time.monotonic())
        figures = f"loss {metrics['loss']:.4f}  {metrics['tokens_per_s']:,.0f} tokens/s"
        self._show(step, figures + self._time_left(step))
        if "eval_loss" in metrics:
            say(f"step {step}/{self._steps}  evaluation loss {metrics['eval_loss']:.4f}")

    def _show(self, step: int, figures: str) -> None:
        if step in (1, self._steps) or step % (1 + (self._steps - 1) // _MAX_PLAIN_LINES) == 0:
            say(f"step {step}/{self._steps}  {figures}")

    def _time_left(self, step: int) -> str:
        """Measured from the end of the first step, which also traces the model."""
        ends = self._step_ends
        if len(ends) < 2:
            return ""
        seconds = (ends[-1] - ends[0]) / (len(ends) - 1) * (self._steps - step)
        return f"  {datetime.timedelta(seconds=round(seconds))} left"


class _Bar(_Lines):
    def __init__(self, bar: Progress) -> None:
        super().__init__()
        self._bar = bar

    def started(self, steps: int) -> None:
        super().started(steps)
        self._task = self._bar.add_task("tracing the model", total=steps)
        self._bar.start()

    def _show(self, step: int, figures: str) -> None:
        self._bar.update(self._task, completed=step, description=figures)
