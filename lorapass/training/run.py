"""A whole run, from checking its input to saving its adapter."""

import dataclasses
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lorapass
from lorapass.data.examples import Examples, load_examples
from lorapass.data.rows import check_rows
from lorapass.notices import notice
from lorapass.plan import Plan
from lorapass.training.interruption import Interruption
from lorapass.training.run_folder import RunFolder
from lorapass.training.schedule import warmup_steps
from lorapass.training.settings import TrainingSettings


class Observer:
    """Is told how a run goes. This one says nothing."""

    def status(self, line: str) -> None:
        """A fact about the run, before it starts."""

    def started(self, steps: int) -> None:
        """The first of `steps` begins."""

    def stepped(self, metrics: dict[str, float]) -> None:
        """A line was added to metrics.jsonl."""


@dataclass(frozen=True)
class Outcome:
    planned_steps: int
    last_metrics: dict[str, float] | None  # None if no step ended, and so nothing was saved
    interrupted: bool


def train(
    settings: TrainingSettings,
    plan: Plan,
    out: Path,
    overwrite: bool = False,
    observer: Observer | None = None,
) -> Outcome:
    """What `lorapass train` does. The cheapest checks come first, and the weights load last."""
    observer = observer or Observer()
    with RunFolder(out, overwrite) as folder:
        examples, held_out = _load_data(settings, observer)
        steps = settings.total_steps(len(examples))
        if warmup_steps(settings.warmup, steps) > steps:
            notice(f"--warmup {settings.warmup:g} outlasts the run's {steps} steps")
        folder.describe(plan, _resolved_settings(settings, examples))
        model = _load_model(settings.model, plan, observer)
        if folder.metrics_path.parent != out:
            observer.status(f"the earlier run stays for now; metrics go to {folder.metrics_path}")

        from lorapass.training.loop import train_steps

        metrics = None
        with Interruption() as interruption:
            observer.started(steps)
            for metrics in train_steps(
                model, settings, plan.seed, examples, held_out, interruption
            ):
                folder.record(metrics)
                observer.stepped(metrics)
            if metrics is not None:
                folder.publish(lambda path: lorapass.save_adapter(model, path))
        return Outcome(steps, metrics, interruption.requested)


def _load_data(settings: TrainingSettings, observer: Observer) -> tuple[Examples, Examples | None]:
    paths = [path for path in (settings.data, settings.eval_data) if path is not None]
    for path in paths:
        check_rows(path)

    # torch and transformers take seconds to import: a broken file should not wait for them.
    from lorapass.pretrained import open_pretrained

    pretrained = open_pretrained(settings.model)
    tokenizer = pretrained.tokenizer()
    loaded = []
    for path in paths:
        loaded.append(load_examples(path, tokenizer, pretrained.config, settings.max_length))
        observer.status(loaded[-1].summary())
    return loaded[0], loaded[1] if settings.eval_data else None


def _load_model(name: str, plan: Plan, observer: Observer) -> Any:
    import torch

    from lorapass.transforming import describe

    model = lorapass.load(name, plan)
    observer.status(describe(model))
    torch.manual_seed(plan.seed)  # for the model's own dropout
    return model


def _resolved_settings(settings: TrainingSettings, examples: Examples) -> dict[str, Any]:
    return {
        "lorapass_version": importlib.metadata.version("lorapass"),
        **dataclasses.asdict(settings),
        "steps": settings.total_steps(len(examples)),
        "max_length": examples.max_length,
        "rows": len(examples),
        "truncated_rows": examples.truncated_rows,
        "skipped_rows": examples.skipped_rows,
    }
