"""The choices of a training run that are not part of the plan."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from lorapass.data.options import DataOptions, flag_of
from lorapass.errors import RunError, did_you_mean
from lorapass.training import schedule
from lorapass.training.objective_settings import OBJECTIVE_SETTINGS, OBJECTIVES, TEMPERATURES

CHECKPOINT_MINUTES = 3  # between checkpoints, unless `save_every` is given
MAX_COUNT = 10**9  # of steps, rows or tokens
TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio")

_EVALUATIONS = 10  # in a run that compares them, unless `eval_every` is given
_COUNTS = (
    *("steps", "batch_size", "max_length", "eval_every", "save_every", "keep_checkpoints"),
    *("generations", "max_new_tokens", "patience"),
)
_FROM_ZERO = ("weight_decay", "max_grad_norm", "beta", "desirable_weight", "undesirable_weight")


@dataclass(frozen=True)
class TrainingSettings:
    """A run's settings. A field is the `lorapass train` flag of its name, where there is one.

    An `objective` of None is yet to be chosen. Once it is, its settings have their defaults.
    """

    model: str
    data: Path | tuple[Path, ...]
    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 4
    max_length: int | None = None
    lr: float | None = None
    lr_schedule: str = schedule.DEFAULT_DECAY
    warmup: float = schedule.DEFAULT_WARMUP
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    eval_data: Path | None = None
    eval_every: int | None = None
    save_every: int | None = None
    keep_checkpoints: int = 2
    overwrite: bool = False
    resume: bool = False
    retune: bool = False
    loraplus_ratio: float = 1.0
    tensorboard: bool = False
    data_options: DataOptions = field(default_factory=DataOptions)
    device: str = "auto"
    adapter: Path | None = None
    allow_other_base: bool = False
    objective: str | None = "sft"
    beta: float | None = None
    desirable_weight: float | None = None
    undesirable_weight: float | None = None
    reward: tuple[str, ...] | None = None
    generations: int | None = None
    temperature: float | None = None
    max_new_tokens: int | None = None
    revision: str | None = None
    eval_fraction: float | None = None
    keep_best: bool = False
    patience: int | None = None
    sample_prompts: Path | None = None
    sample_tokens: int | None = None  # --max-new-tokens, if the objective itself samples nothing
    log_to: tuple[str, ...] = ()
    image_settings: str | None = None
    seed: int = 0  # the plan's

    def __post_init__(self) -> None:
        for name in _COUNTS:
            count = getattr(self, name)
            is_count = count is None or 1 <= count <= MAX_COUNT
            self._require(is_count, name, f"from 1 to {MAX_COUNT:,}")
        if self.objective is not None:
            self._fit_to_objective(self.objective)
        has_epochs = self.epochs is None or 0 < self.epochs <= MAX_COUNT
        self._require(has_epochs, "epochs", f"above 0 and at most {MAX_COUNT:,}")
        for name in ("lr", "loraplus_ratio"):
            value = getattr(self, name)
            self._require(value is None or 0 < value < math.inf, name, "a finite number above 0")
        for name in _FROM_ZERO:
            self._require(
                0 <= (getattr(self, name) or 0) < math.inf, name, "a finite number from 0"
            )
        lowest, highest = TEMPERATURES
        has_temperature = self.temperature is None or lowest <= self.temperature <= highest
        self._require(has_temperature, "temperature", f"from {lowest} to {highest}")
        self._require(self.generations != 1, "generations", "at least 2, as answers are compared")
        self._require(
            0 <= self.warmup < 1 or (self.warmup >= 1 and float(self.warmup).is_integer()),
            "warmup",
            "a whole number of steps, or a fraction of the run below 1",
        )
        self._require(
            self.lr_schedule in schedule.DECAYS,
            "lr_schedule",
            f"one of {', '.join(schedule.DECAYS)}."
            + did_you_mean(self.lr_schedule, schedule.DECAYS),
        )
        self._check_validation()
        for name in self.log_to:
            if name not in TRACKERS:
                raise RunError(
                    f"--log-to {name} is invalid: it must be among {', '.join(TRACKERS)}."
                    + did_you_mean(name, TRACKERS)
                )
        if self.resume and self.overwrite:
            raise RunError("--resume and --overwrite cannot be used together")
        if self.allow_other_base and self.adapter is None:
            raise RunError("--allow-other-base needs --adapter")
        if self.retune and not self.resume:
            raise RunError("--retune needs --resume")

    @property
    def data_paths(self) -> tuple[Path, ...]:
        return self.data if isinstance(self.data, tuple) else (self.data,)

    @property
    def trackers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.log_to, *["tensorboard"] * self.tensorboard)))

    @property
    def compares_evaluations(self) -> bool:
        return self.keep_best or self.patience is not None

    def interval_for_comparing(self, rows: int) -> int:
        """The default of `eval_every`, where evaluations are compared: an epoch at most."""
        tenth = math.ceil(self.total_steps(rows) / _EVALUATIONS)
        return min(tenth, math.ceil(rows / self.batch_size))

    def total_steps(self, rows: int) -> int:
        """The run's length: one epoch by default, and the shorter of `steps` and `epochs`."""
        if self.steps is not None and self.epochs is None:
            return self.steps
        steps = max(1, schedule.steps_in(self.epochs or 1, math.ceil(rows / self.batch_size)))
        return min(steps, self.steps or steps)

    def learning_rate(self, step: int, steps: int) -> float:
        assert self.lr is not None
        return schedule.learning_rate(step, steps, self.lr, self.lr_schedule, self.warmup)

    def _check_validation(self) -> None:
        if self.eval_fraction is not None:
            self._require(0 < self.eval_fraction < 1, "eval_fraction", "above 0 and below 1")
            if self.eval_data is not None:
                raise RunError("--eval-fraction and --eval-data cannot be used together")
        if self.data_options.eval_split is not None and self.eval_data is None:
            raise RunError(f"--eval-split {self.data_options.eval_split} needs --eval-data")
        if self.eval_data is not None or self.eval_fraction is not None:
            return
        needs = "needs --eval-data, or --eval-fraction to hold out some of --data"
        if self.keep_best:
            raise RunError(f"--keep-best {needs}")
        if self.patience is not None:
            raise RunError(f"--patience {self.patience} {needs}")
        if self.eval_every is not None and self.sample_prompts is None:
            raise RunError(f"--eval-every {self.eval_every} {needs}")

    def _fit_to_objective(self, objective: str) -> None:
        """Give the objective's settings their defaults, and refuse those of the others."""
        known = f"one of {', '.join(OBJECTIVES)}." + did_you_mean(objective, OBJECTIVES)
        self._require(objective in OBJECTIVES, "objective", known)
        kind, defaults = OBJECTIVES[objective]
        if self.sample_prompts and self.max_new_tokens and "max_new_tokens" not in defaults:
            object.__setattr__(self, "sample_tokens", self.max_new_tokens)
            object.__setattr__(self, "max_new_tokens", None)
        for name in OBJECTIVE_SETTINGS:
            if getattr(self, name) is None:
                object.__setattr__(self, name, defaults.get(name))
            elif name not in defaults:
                takers = [each for each, traits in OBJECTIVES.items() if name in traits.defaults]
                samples = "--sample-prompts or " * (name == "max_new_tokens")
                raise RunError(
                    f"{flag_of(name)} is for {samples}--objective {' or '.join(takers)}, not "
                    f"{objective}"
                )
        object.__setattr__(self, "data_options", replace(self.data_options, kind=kind))
        if "reward" in defaults and not self.reward:
            raise RunError(f"--objective {objective} needs --reward FILE.py:FUNCTION")
        if objective in ("dpo", "kto"):
            self._require(self.beta != 0, "beta", f"above 0 for {objective}")
        if objective == "kto":
            self._require(self.batch_size > 1, "batch_size", "at least 2 for kto's estimate of KL")

    def _require(self, holds: bool, name: str, expected: str) -> None:
        if not holds:
            flag = f"{flag_of(name)} {getattr(self, name)}"
            raise RunError(f"{flag} is invalid: it must be {expected}")
