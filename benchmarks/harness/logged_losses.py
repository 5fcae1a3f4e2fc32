"""How a contender with a Trainer of its own reports its steps."""

from collections.abc import Callable
from typing import Any

import transformers


class LoggedLosses(transformers.TrainerCallback):
    """Hands each logged loss to `on_step`. The Trainer must log at every step."""

    def __init__(self, on_step: Callable[[float], None]) -> None:
        self._on_step = on_step

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            self._on_step(logs["loss"])
