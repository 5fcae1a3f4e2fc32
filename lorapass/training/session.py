"""The part of a run that one set of processes does: restore, step, save."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import lorapass
from lorapass.adapters.folders import tokenizer_folder
from lorapass.config.plan import Plan
from lorapass.errors import LorapassError, PeerError, RunError
from lorapass.execution.compiled_model import compiled_of
from lorapass.execution.describe import resolved_choices
from lorapass.training.best_step import BestStep
from lorapass.training.checkpoint.checkpoints import Checkpoint
from lorapass.training.checkpoint.differences import report_new_choices, settings_of
from lorapass.training.checkpoint.optimizer_state import (
    OPTIMIZER_FILE,
    gather_optimizer_file,
    restore_optimizer,
)
from lorapass.training.checkpoint.reference_state import reference_files, restore_reference
from lorapass.training.inputs import RunInputs
from lorapass.training.job.job_file import job_files
from lorapass.training.loop import DivergedError, TrainingLoop
from lorapass.training.ranks import Ranks
from lorapass.training.reporting.local_paths import without_local_paths
from lorapass.training.reporting.observer import Observer, Outcome
from lorapass.training.reporting.trackers import Trackers
from lorapass.training.results import Results
from lorapass.training.run_folder import (
    METRICS_FILE,
    Metrics,
    RunFolder,
    evaluation_name,
    metrics_file,
)
from lorapass.training.samples.sampler import Sampler
from lorapass.training.saved_tokenizer import tokenizer_files
from lorapass.training.settings import CHECKPOINT_MINUTES, TrainingSettings


class Session:
    """Restores, trains and saves a run. Every public method is collective.

    Only rank 0 touches the folder.
    """

    def __init__(
        self,
        loop: TrainingLoop,
        settings: TrainingSettings,
        plan: Plan,
        inputs: RunInputs,
        folder: RunFolder,
        ranks: Ranks,
        sampler: Sampler | None,
    ) -> None:
        self.history: list[Metrics] = []
        self._loop, self._settings, self._plan, self._inputs = loop, settings, plan, inputs
        self._record = without_local_paths(inputs.full_record)
        self._folder, self._ranks = folder, ranks
        self._compiled = compiled_of(loop.model)
        # As of the last whole step: an abandoned one has advanced the model's own counter.
        self._dropout_steps = self._compiled.dropout.steps
        self._loss_scale = self._loss_scale_now()
        self._checkpointed_step, self._checkpointed_at = 0, time.monotonic()
        self._best, self._sampler = BestStep(loop.model, settings, ranks), sampler
        self._results = Results(loop.model, plan, inputs, self._record, settings.adapter, folder)
        self._trackers = Trackers(settings.trackers, settings_of(plan, self._record))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Take the optimizer, the reference and the history. The model has the adapter already."""
        restore_optimizer(checkpoint, self._loop.model, self._loop.optimizer)
        restore_reference(checkpoint, self._loop.task.reference)
        self._compiled.dropout.steps = self._dropout_steps = checkpoint.state["dropout_steps"]
        if self._loop.loss_scale is not None and checkpoint.state["loss_scale"]:
            self._loop.loss_scale.restore(checkpoint.state["loss_scale"])
        self._loss_scale = self._loss_scale_now()
        self._compiled.int8.verdict = checkpoint.state["int8_verdict"]
        self._checkpointed_step = checkpoint.step
        self.history = [json.loads(line) for line in checkpoint.files[METRICS_FILE].splitlines()]
        report_new_choices(checkpoint.state["resolved_choices"], self._resolved_choices())
        self._trackers.restore(checkpoint.state.get("tracker_runs", {}))
        self._best.restore(checkpoint)
        rows = "eval_data_fingerprint"
        is_comparable = checkpoint.state["settings"].get(rows) == self._record[rows]
        if "eval_loss" not in self.history[-1]:  # The stop may have cut an evaluation short.
            self.history[-1] |= self._loop.evaluation_after(checkpoint.step)
            is_comparable = True
        if is_comparable:
            self._best.compare(self.history[-1])

    def train(self, observer: Observer) -> None:
        """Take the remaining steps, with their metrics and checkpoints."""
        self._ranks.on_first(self._describe)
        observer.started(self._loop.steps, len(self.history), evaluation_name(self._record))
        with self._salvaging():
            self._sample(observer)  # The stop may have come before the answers.
            steps = self._loop.run(len(self.history) + 1)
            while not self._best.is_out_of_patience and (metrics := next(steps, None)):
                self._note_step(metrics)
                self._ranks.relay_notices()
                observer.stepped(metrics)
                self._best.compare(metrics)
                self._sample(observer)
                if self._is_checkpoint_due():
                    self._save_checkpoint()
            if self.history and self._ranks.is_first:
                self._begin_writing()

    def close(self) -> None:
        """End the trackers' runs, however this one has ended."""
        self._trackers.close()

    def finish(self) -> Outcome:
        """Save the adapter, and then the card and the plot, whose failure must not cost it."""
        settings, signal = self._settings, self._loop.interruption.signal
        if not self.history:
            return Outcome(self._loop.steps, None, signal)
        # A last checkpoint lets a restart of a finished run find nothing left to do.
        if signal or self._checkpointed_step or settings.save_every or settings.resume:
            with self._salvaging():
                self._save_checkpoint()
        kept_step = self._best.put_back()
        self._save_adapter(kept_step)
        self._ranks.on_first(lambda: self._results.publish(self.history, kept_step))
        best = self.history[self._best.step - 1] if self._best.step else None
        return Outcome(self._loop.steps, self.history[-1], signal, best, kept_step is not None)

    @contextlib.contextmanager
    def _salvaging(self) -> Iterator[None]:
        """Save the best adapter if the run diverges. Add to any error what is left of the run."""
        try:
            yield
        except PeerError:
            raise
        except LorapassError as error:
            left = [self._save_best_of_diverged()] if isinstance(error, DivergedError) else []
            if self._checkpointed_step:
                kept = self._folder.checkpoints.path(self._checkpointed_step)
                left.append(f"The last checkpoint is whole: {kept}")
            if not left:
                raise
            raise RunError(". ".join([str(error).rstrip("."), *left])) from None

    def _save_best_of_diverged(self) -> str:
        """Save what `--keep-best` has kept of a run that has diverged, and say so in a sentence."""
        if (kept_step := self._best.put_back()) is None:
            return "No adapter was saved"
        self._ranks.on_first(self._begin_writing)
        self._save_adapter(kept_step)
        folder = self._ranks.on_first(
            lambda: self._results.publish_diverged(self.history, kept_step)
        )
        return f"Saved the best adapter, that of step {kept_step}, to {folder}"

    def _save_adapter(self, kept_step: int | None) -> None:
        lorapass.save_adapter(self._loop.model, self._folder.working)
        if kept_step is not None:
            record = self._description() | {"kept_step": kept_step}
            self._ranks.on_first(lambda: self._folder.amend(record))
        self._ranks.on_first(self.close)  # TensorBoard's folder may be about to move.

    def _describe(self) -> None:
        job = job_files(self._settings, self._plan, self._record, self._folder.path)
        system_prompt = self._inputs.examples.system_prompt
        self._folder.describe(self._plan, self._description(), self.history, system_prompt, job)

    def _description(self) -> dict[str, Any]:
        """For training.json. The held-out rows are too many for each checkpoint and tracker."""
        held_out = self._inputs.held_out_rows
        return self._record | ({"held_out_rows": held_out} if held_out else {})

    def _sample(self, observer: Observer) -> None:
        """Answer the sample prompts, if this step evaluates and the folder has no answers of it."""
        step, folder, interruption = len(self.history), self._folder, self._loop.interruption
        if self._sampler is None or not step or not self._loop.is_evaluation_due(step):
            return
        if self._ranks.on_first(lambda: any(each["step"] == step for each in folder.samples)):
            return
        answers = None
        with interruption.abandonable():
            answers = self._sampler.answers(interruption.is_requested)
        if answers is None:
            interruption.is_requested()
            return
        samples = [{"step": step, **answer} for answer in answers]
        self._ranks.on_first(lambda: folder.record_samples(samples))
        observer.sampled(samples)

    def _is_checkpoint_due(self) -> bool:
        if every := self._settings.save_every:
            return len(self.history) % every == 0
        is_late = time.monotonic() - self._checkpointed_at >= 60 * CHECKPOINT_MINUTES
        return bool(self._ranks.largest(int(is_late)))  # Their clocks differ.

    def _save_checkpoint(self) -> None:
        step, checkpoints = len(self.history), self._folder.checkpoints
        if step == self._checkpointed_step:
            return
        if self._ranks.largest(int(not self._loop.has_finite_weights())):
            raise DivergedError(f"a weight is NaN or infinite after step {step}. Try a lower --lr")
        optimizer_file = gather_optimizer_file(self._loop.model, self._loop.optimizer, self._ranks)
        files = reference_files(self._loop.task.reference) | self._best.files()

        @self._folder.reporting_os_errors()
        def commit() -> None:
            state = {
                "dropout_steps": self._dropout_steps,
                "loss_scale": self._loss_scale,
                "int8_verdict": self._compiled.int8.verdict,
                "resolved_choices": self._resolved_choices(),
                "best": self._best.state(),
                "tracker_runs": self._trackers.run_ids,
                "settings": settings_of(self._plan, self._record),
            }
            files.update({OPTIMIZER_FILE: optimizer_file, METRICS_FILE: metrics_file(self.history)})
            if tokenizer_folder(self._settings.adapter):  # Nothing else would lead back to it.
                files.update(tokenizer_files(self._results.tokenizer()))
            checkpoints.commit_draft(step, state, files, self._settings.keep_checkpoints)

        draft = self._ranks.on_first(self._folder.reporting_os_errors()(checkpoints.begin_draft))
        lorapass.save_adapter(self._loop.model, draft)
        self._ranks.on_first(commit)
        self._checkpointed_step, self._checkpointed_at = step, time.monotonic()

    def _note_step(self, metrics: Metrics) -> None:
        if self._ranks.is_first:
            self._begin_writing()
            self._folder.record(metrics)
            self._trackers.log(metrics)
        self.history.append(metrics)
        self._dropout_steps = self._compiled.dropout.steps
        self._loss_scale = self._loss_scale_now()

    def _loss_scale_now(self) -> dict[str, Any] | None:
        return None if self._loop.loss_scale is None else self._loop.loss_scale.state()

    def _begin_writing(self) -> None:
        self._folder.begin()
        self._trackers.start(self._folder.working, self._folder.path.resolve().name, self.history)

    def _resolved_choices(self) -> dict[str, Any]:
        """What "auto" settings came to, as JSON would give them back from a checkpoint."""
        return json.loads(json.dumps(resolved_choices(self._loop.model)))
