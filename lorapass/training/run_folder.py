"""The folder that a run writes, and the care that keeps earlier results whole."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from lorapass.adapters.folders import CHECKPOINTS_FOLDER
from lorapass.config.plan import Plan
from lorapass.config.plan_file import plan_to_toml
from lorapass.conventions import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from lorapass.errors import RunError
from lorapass.notices import notice
from lorapass.training.checkpoint.checkpoints import Checkpoints
from lorapass.training.folder_lock import locked
from lorapass.training.job.job_file import JOB_FILE, is_users_own
from lorapass.training.samples.samples_file import SAMPLES_FILE, Sample, read_samples, samples_file
from lorapass.training.system_prompt import SYSTEM_PROMPT_FILE, system_prompt_file
from lorapass.utils.files import (
    append_line,
    remove_drafts,
    rename_folder,
    replace_file,
    replace_files,
)

EVENT_FILE_SUFFIX = ".lorapass"

# Of training.json and of the lines of metrics.jsonl and samples.jsonl. Version 1 had paths.
FORMAT_VERSION = 2
PLAN_FILE = "plan.toml"
SETTINGS_FILE = "training.json"
METRICS_FILE = "metrics.jsonl"
PLOT_FILE = "loss.png"
RESULT_FILES = (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, PLOT_FILE)
RUN_FILES = (PLAN_FILE, SETTINGS_FILE, METRICS_FILE, SYSTEM_PROMPT_FILE, *RESULT_FILES)
TENSORBOARD_FOLDER = "tensorboard"
REPLACEMENT_FOLDER = "unfinished-run"
_MOVING_IN = ".finished-run"

Metrics = dict[str, float]


class RunFolder:
    """A run's `--out` folder. Entering locks and checks it; nothing changes before a step ends.

    A run that replaces another writes to a subfolder, and moves in once it has an adapter.
    """

    def __init__(self, path: Path, overwrite: bool = False, resume: bool = False) -> None:
        self.path = path
        self.working = path
        self._overwrite, self._resume = overwrite, resume
        self.samples: list[Sample] = []
        self._resumed_step = 0
        self._unwritten: dict[str, bytes] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup, self.reporting_os_errors():
            if self.path.exists() and not self.path.is_dir():
                raise RunError(f"--out {self.path} is a file, not a folder")
            for folder in reversed((self.path, *self.path.parents)):
                if not folder.exists():
                    cleanup.callback(_remove_if_empty, folder)
            self.path.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(locked(self.path))
            self._move_in()
            self._choose_working_folder()
            cleanup.callback(self._tidy)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                probe.write(b"\0")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def checkpoints(self) -> Checkpoints:
        return _checkpoints_in(self.working)

    @property
    def is_replacing(self) -> bool:
        """Whether an earlier run still has the folder, and this one writes to a subfolder."""
        return self.working != self.path

    @property
    def metrics_path(self) -> Path:
        """Where this run's metrics are written as it goes."""
        return self.working / METRICS_FILE

    def describe(
        self,
        plan: Plan,
        record: Mapping[str, Any],
        history: list[Metrics],
        system_prompt: str | None = None,
        job_files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Say what the run is, and which steps it has behind it. Both are written with the next."""
        earlier = read_samples(self.working) or []
        self.samples = [sample for sample in earlier if sample["step"] <= len(history)]
        self._resumed_step = len(history)
        self._unwritten = {
            PLAN_FILE: plan_to_toml(plan).encode(),
            SETTINGS_FILE: _settings_file(record),
            METRICS_FILE: metrics_file(history),
        }
        if system_prompt is not None:
            self._unwritten[SYSTEM_PROMPT_FILE] = system_prompt_file(system_prompt)
        if self.samples:
            self._unwritten[SAMPLES_FILE] = samples_file(self.samples)
        if job_files and is_users_own(path := self.path / JOB_FILE):
            notice(
                f"{path} was written or edited by someone else, so the run's does not replace it"
            )
        elif job_files:
            self._unwritten |= job_files

    def begin(self) -> None:
        """Write what `describe` was told, unless that is done."""
        if not self._unwritten:
            return
        with self.reporting_os_errors():
            if self.is_replacing and not self._resumed_step:
                shutil.rmtree(self.working, ignore_errors=True)
                self.working.mkdir()
            self.checkpoints.set_aside_after(self._resumed_step)
            remove_event_files(self.working / TENSORBOARD_FOLDER)
            for folder in {(self.working / name).parent for name in self._unwritten}:
                folder.mkdir(parents=True, exist_ok=True)
                remove_drafts(folder)
            replace_files(self.working, self._unwritten)
            if SYSTEM_PROMPT_FILE not in self._unwritten:
                (self.working / SYSTEM_PROMPT_FILE).unlink(missing_ok=True)
            if not self.samples:
                _remove_samples(self.working)
        self._unwritten = {}

    def record(self, metrics: Metrics) -> None:
        """Append one step's line."""
        self.begin()
        with self.reporting_os_errors():
            append_line(self.metrics_path, json.dumps(metrics, allow_nan=False))

    def check_room_for_samples(self) -> None:
        if read_samples(self.path) is None:
            raise RunError(
                f"the answers to --sample-prompts would replace {self.path / SAMPLES_FILE}, which "
                "no run has written: rename it, or choose another --out"
            )

    def record_samples(self, samples: Sequence[Sample]) -> None:
        self.begin()
        self.samples += samples
        with self.reporting_os_errors():
            replace_file(self.working / SAMPLES_FILE, samples_file(self.samples))

    def amend(self, record: Mapping[str, Any]) -> None:
        """Write training.json again, with what is known only at the end."""
        with self.reporting_os_errors():
            replace_file(self.working / SETTINGS_FILE, _settings_file(record))

    def publish(self) -> None:
        """Replace an earlier run by this one. Call it once `working` holds the adapter."""
        if not self.is_replacing:
            return
        with self.reporting_os_errors():
            # From here on the subfolder holds a result, which no failure may discard.
            finished, self.working = self.working, self.path
            self.checkpoints.discard_all()
            remove_event_files(self.path / TENSORBOARD_FOLDER)
            for name in (PLOT_FILE, SYSTEM_PROMPT_FILE):  # The new run may not replace them.
                (self.path / name).unlink(missing_ok=True)
            _remove_samples(self.path)
            rename_folder(finished, self.path / _MOVING_IN)
            self._move_in()

    @contextlib.contextmanager
    def reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise RunError(f"cannot write to --out {self.path}: {reason}") from None

    def _choose_working_folder(self) -> None:
        earlier = [name for name in RUN_FILES if os.path.lexists(self.path / name)]
        for name in earlier:
            if (self.path / name).is_dir():
                raise RunError(f"--out {self.path}: {name} is a folder, and cannot be replaced")
        replacement = self.path / REPLACEMENT_FOLDER
        if self.checkpoints.steps():
            earlier.append(CHECKPOINTS_FOLDER)
        if _checkpoints_in(replacement).steps():
            earlier.append(REPLACEMENT_FOLDER)
        can_resume = CHECKPOINTS_FOLDER in earlier or REPLACEMENT_FOLDER in earlier
        if (self._overwrite and earlier) or (self._resume and REPLACEMENT_FOLDER in earlier):
            self.working = replacement
        elif earlier and not self._resume:
            raise RunError(
                f"--out {self.path} already holds a run ({', '.join(earlier)}). Choose another "
                f"folder, or pass {'--resume to continue it or ' * can_resume}--overwrite to "
                "replace it."
            )
        elif not can_resume and set(earlier) & set(RESULT_FILES):
            raise RunError(
                f"--out {self.path} holds a finished run with no checkpoint, so --resume cannot "
                "continue it. Choose another folder, or pass --overwrite in place of --resume."
            )

    def _move_in(self) -> None:
        """Move a finished run's files up. The next run completes a move that a kill cut short."""
        finished = self.path / _MOVING_IN
        if finished.is_dir():
            _merge_folder(finished, self.path)

    def _tidy(self) -> None:
        self.checkpoints.tidy()
        has_result = self.checkpoints.steps() or (self.working / ADAPTER_WEIGHTS_FILE).exists()
        if self.is_replacing and not has_result:
            shutil.rmtree(self.working, ignore_errors=True)


def evaluation_name(record: Mapping[str, Any]) -> str:
    """What `eval_loss` is called, so that nobody takes training rows for held-out ones."""
    return "loss on training rows" if record.get("eval_is_training_data") else "evaluation loss"


def metrics_file(history: list[Metrics]) -> bytes:
    return "".join(json.dumps(metrics, allow_nan=False) + "\n" for metrics in history).encode()


def _settings_file(record: Mapping[str, Any]) -> bytes:
    return (json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n").encode()


def _remove_samples(folder: Path) -> None:
    if read_samples(folder):
        (folder / SAMPLES_FILE).unlink()


def _checkpoints_in(folder: Path) -> Checkpoints:
    return Checkpoints(folder / CHECKPOINTS_FOLDER)


def _merge_folder(source: Path, target: Path) -> None:
    for path in sorted(source.iterdir()):
        if path.is_dir() and (target / path.name).is_dir():
            _merge_folder(path, target / path.name)
        else:
            path.replace(target / path.name)
    source.rmdir()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def remove_event_files(folder: Path) -> None:
    """Delete lorapass's TensorBoard files, as a resumed run logs its history anew."""
    paths = list(folder.glob(f"events.out.tfevents.*{EVENT_FILE_SUFFIX}"))
    for path in paths:
        path.unlink()
    if paths:
        with contextlib.suppress(OSError):  # Only an empty folder goes.
            folder.rmdir()
