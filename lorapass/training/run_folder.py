"""The folder that a run writes, and the care that keeps earlier results whole."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from lorapass.errors import RunError
from lorapass.plan import Plan
from lorapass.plan_file import plan_to_toml

FORMAT_VERSION = 1  # of training.json and of the lines of metrics.jsonl
PLAN_FILE = "plan.toml"
SETTINGS_FILE = "training.json"
METRICS_FILE = "metrics.jsonl"
RUN_FILES = (
    PLAN_FILE,
    SETTINGS_FILE,
    METRICS_FILE,
    "adapter_config.json",
    "adapter_model.safetensors",
)


class RunFolder:
    """Entering checks the folder. Nothing is left in it unless a step is recorded.

    A run that replaces another writes to a subfolder, and moves in once it has an adapter.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self._overwrite = overwrite
        self._working = path
        self._created: list[Path] = []
        self._descriptions: dict[str, str] = {}

    def __enter__(self) -> Self:
        try:
            with self._reporting_os_errors():
                self._prepare()
        except BaseException:
            self._clean_up()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._clean_up()

    @property
    def metrics_path(self) -> Path:
        """Where this run's metrics are written as it goes."""
        return self._working / METRICS_FILE

    def describe(self, plan: Plan, settings: Mapping[str, Any]) -> None:
        """Say what the run is. It is written with the first step."""
        record = {"format_version": FORMAT_VERSION, **settings}
        self._descriptions = {
            METRICS_FILE: "",
            PLAN_FILE: plan_to_toml(plan),
            SETTINGS_FILE: json.dumps(record, indent=2, default=os.fspath) + "\n",
        }

    def record(self, metrics: Mapping[str, float]) -> None:
        """Append one step's line."""
        line = json.dumps(metrics, allow_nan=False) + "\n"
        with self._reporting_os_errors():
            for name, content in self._descriptions.items():
                # Exclusive, in case another run took the folder while this one loaded.
                with (self._working / name).open("x", encoding="utf-8") as file:
                    file.write(content)
            self._descriptions = {}
            with self.metrics_path.open("a", encoding="utf-8") as file:
                file.write(line)

    def publish(self, save_adapter: Callable[[Path], object]) -> None:
        """Write the adapter, and only then replace an earlier run."""
        with self._reporting_os_errors():
            save_adapter(self._working)
            # From here on the subfolder holds a result, which a failed move must not discard.
            finished, self._working = self._working, self.path
            if finished != self.path:
                for file in sorted(finished.iterdir()):
                    file.replace(self.path / file.name)
                finished.rmdir()

    def _prepare(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"--out {self.path} is a file, not a folder")
        earlier = [name for name in RUN_FILES if os.path.lexists(self.path / name)]
        if earlier and not self._overwrite:
            raise RunError(
                f"--out {self.path} already holds a run ({', '.join(earlier)}). "
                "Choose another folder, or pass --overwrite to replace it."
            )
        for name in earlier:
            if (self.path / name).is_dir():
                raise RunError(f"--out {self.path}: {name} is a folder, and cannot be replaced")
        self._created = [
            folder for folder in (self.path, *self.path.parents) if not folder.exists()
        ]
        self.path.mkdir(parents=True, exist_ok=True)
        if earlier:
            self._working = Path(tempfile.mkdtemp(prefix="unfinished-", dir=self.path))
        with tempfile.TemporaryFile(dir=self._working, buffering=0) as probe:
            probe.write(b"\0")

    def _clean_up(self) -> None:
        if self._working != self.path:
            shutil.rmtree(self._working, ignore_errors=True)
        for folder in self._created:
            with contextlib.suppress(OSError):  # Only an empty folder goes.
                folder.rmdir()

    @contextlib.contextmanager
    def _reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            if isinstance(error, FileExistsError):
                reason = f"{error.filename} already exists"
            raise RunError(f"cannot write to --out {self.path}: {reason}") from None
