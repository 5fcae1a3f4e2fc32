"""The picture of a run's loss."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_POINTS_IN_TREND = 20
_MAX_MARKED_POINTS = 40


def loss_figure(history: Sequence[Mapping[str, float]], evaluation: str) -> Figure:
    """A figure of the training and evaluation losses by step."""
    # Not pyplot, which would look for a display.
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss per labelled token")
    steps, losses = _series(history, "loss")
    window = len(steps) // _POINTS_IN_TREND
    if window > 2:
        axes.plot(steps, losses, color="C0", alpha=0.3, linewidth=1, label="training")
        centres, means = _moving_mean(steps, window), _moving_mean(losses, window)
        axes.plot(centres, means, color="C0", label=f"training, mean of {window} steps")
    else:
        axes.plot(steps, losses, color="C0", marker=_marker(steps, "."), label="training")
    steps, losses = _series(history, "eval_loss")
    if len(steps):
        axes.plot(steps, losses, color="C1", marker=_marker(steps, "o"), label=evaluation)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def loss_plot_png(history: Sequence[Mapping[str, float]], evaluation: str) -> bytes:
    picture = io.BytesIO()
    loss_figure(history, evaluation).savefig(picture, format="png")
    return picture.getvalue()


def _series(history: Sequence[Mapping[str, float]], name: str) -> tuple[np.ndarray, np.ndarray]:
    lines = [metrics for metrics in history if name in metrics]
    return np.array([line["step"] for line in lines]), np.array([line[name] for line in lines])


def _moving_mean(values: np.ndarray, window: int) -> np.ndarray:
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[window:] - sums[:-window]) / window


def _marker(steps: np.ndarray, shape: str) -> str:
    return shape if len(steps) <= _MAX_MARKED_POINTS else ""
