"""The user's reward functions: loading them, calling them as TRL does, and checking the results."""

import asyncio
import copy
import importlib.util
import inspect
import itertools
import math
import os
import reprlib
import statistics
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lorapass.chat.conversations import Conversation
from lorapass.data.locations import RowLocation
from lorapass.data.row_kinds import Prompt
from lorapass.data.values import listed
from lorapass.errors import RunError, did_you_mean
from lorapass.training.run_folder import Metrics
from lorapass.utils.text import one_line

_OUR_OWN_KEYS = ("is_context", "has_null_content")
_NO_COLUMNS = ("prompt", "completion")
_USERS_FAILURES = (Exception, SystemExit)


class Sample(NamedTuple):
    """One sampled answer, with the row that it answers."""

    location: RowLocation
    prompt: Prompt
    text: str
    token_ids: list[int]


class Progress(NamedTuple):
    """How far the run is, under the names of transformers' `TrainerState`."""

    global_step: int
    max_steps: int


def split_reward(flag: str) -> tuple[Path, str]:
    """The file and the function's name in the value of a `--reward`."""
    file, _, name = flag.rpartition(":")
    if not file or not name.isidentifier():
        raise RunError(f"--reward {flag} is invalid: it must be FILE.py:FUNCTION")
    return Path(file), name


class Rewards:
    """The sum of some functions. Each file runs once, when this is made."""

    def __init__(self, flags: Sequence[str]) -> None:
        modules: dict[Path, ModuleType] = {}
        self._functions = []
        # One loop for all calls, as a client that a function keeps is bound to its first.
        runner = asyncio.Runner()
        weakref.finalize(self, runner.close)
        for flag in flags:
            file, name = split_reward(flag)
            modules[file] = modules.get(file) or _run_file(file, flag)
            self._functions.append(_Function(flag, modules[file], name, runner))

    def check_columns(self, columns: Sequence[str]) -> None:
        """Refuse a function that needs an argument which no row has."""
        given = [*_arguments([], columns), *_context(Progress(0, 0), {})]
        for function in self._functions:
            for name, parameter in function.parameters.items():
                is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
                if parameter.default is parameter.empty and not is_variadic and name not in given:
                    raise RunError(
                        f"--reward {function.flag} takes {name!r}, but is given only "
                        f"{listed(given)}.{did_you_mean(name, given)}"
                    )

    def of(
        self, samples: Sequence[Sample], columns: Sequence[str], progress: Progress
    ) -> tuple[list[float], Metrics]:
        """Each sample's reward, and the metrics of each function. None leaves a function out."""
        logged: dict[str, list[float]] = {}
        context = _context(progress, logged)
        given = [function(samples, columns, context) for function in self._functions]
        metrics = {name: statistics.fmean(values) for name, values in logged.items()}
        for function, values in zip(self._functions, given, strict=True):
            if numbers := [value for value in values if value is not None]:
                spread = statistics.stdev(numbers) if len(numbers) > 1 else 0.0
                metrics[f"rewards/{function.name}/mean"] = statistics.fmean(numbers)
                metrics[f"rewards/{function.name}/std"] = spread
        sums = []
        for sample, parts in zip(samples, zip(*given, strict=True), strict=True):
            if all(part is None for part in parts):
                names = " and ".join(f"--reward {each.flag}" for each in self._functions)
                raise RunError(f"{sample.location}: {names} returned None, so it has no reward")
            sums.append(sum(part or 0.0 for part in parts))
        return sums, metrics


class _Function:
    """One reward function. Whatever goes wrong in it is named with its row."""

    def __init__(self, flag: str, module: ModuleType, name: str, runner: asyncio.Runner) -> None:
        self.flag, self.name, self._file = flag, name, str(module.__file__)
        if not callable(function := getattr(module, name, None)):
            others = [each for each, value in vars(module).items() if callable(value)]
            raise RunError(
                f"--reward {flag}: the file has no function {name!r}.{did_you_mean(name, others)}"
            )
        self._function: Callable[..., Any] = function
        try:
            self._runner, self.parameters = runner, inspect.signature(function).parameters
        except ValueError:
            raise RunError(
                f"--reward {flag}: {name!r} is built in, and takes no keywords"
            ) from None

    def __call__(
        self, samples: Sequence[Sample], columns: Sequence[str], context: dict[str, Any]
    ) -> list[float | None]:
        try:
            result = self._call(samples, columns, context)
        except _USERS_FAILURES as error:
            raise self._named(error, samples, columns, context) from None
        if not isinstance(result, list | tuple) or len(result) != len(samples):
            raise RunError(
                f"{_rows_of(samples)}: --reward {self.flag} returned {reprlib.repr(result)}, but "
                f"must return a list with a number for each of the {len(samples)} completions"
            )
        return [self._number(*each) for each in zip(result, samples, strict=True)]

    def _call(
        self, samples: Sequence[Sample], columns: Sequence[str], context: dict[str, Any]
    ) -> Any:
        # Copies, as a function that changed its rows would part a resumed run from an unbroken one.
        arguments = copy.deepcopy(_arguments(samples, columns)) | context
        if not any(each.kind is each.VAR_KEYWORD for each in self.parameters.values()):
            arguments = {name: each for name, each in arguments.items() if name in self.parameters}
        result = self._function(**arguments)
        result = self._runner.run(result) if inspect.iscoroutine(result) else result
        if inspect.isgenerator(result) or isinstance(result, map):
            return list(result)
        return result.tolist() if hasattr(result, "tolist") else result

    def _named(
        self,
        error: BaseException,
        samples: Sequence[Sample],
        columns: Sequence[str],
        context: dict[str, Any],
    ) -> RunError:
        """The error with its row, which is found by calling the function for each by itself."""
        for _, group in itertools.groupby(samples, lambda sample: sample.location):
            try:
                self._call(own := list(group), columns, context)
            except _USERS_FAILURES as again:
                if type(again) is type(error):
                    samples, error = own, again
                    break
        return RunError(f"{_rows_of(samples)}: --reward {self.flag} {_raised(error, self._file)}")

    def _number(self, value: Any, sample: Sample) -> float | None:
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            shown = "NaN" if str(value) == "nan" else reprlib.repr(value)
            raise RunError(
                f"{sample.location}: --reward {self.flag} returned {shown} for the completion "
                f"{reprlib.repr(sample.text)}, but a reward must be a finite number"
            )
        return number


def _arguments(samples: Sequence[Sample], columns: Sequence[str]) -> dict[str, list[Any]]:
    """Lists with an entry for each sample. A prompt that is a string has a string as its answer."""
    wanted = (name for name in columns if name not in _NO_COLUMNS)
    return {
        **{name: [each.prompt.record.get(name) for each in samples] for name in wanted},
        "prompts": [_as_given(each.prompt) for each in samples],
        "completions": [
            each.text if each.prompt.is_string else [{"role": "assistant", "content": each.text}]
            for each in samples
        ],
        "completion_ids": [each.token_ids for each in samples],
    }


def _context(progress: Progress, logged: dict[str, list[float]]) -> dict[str, Any]:
    """The arguments that are not about the samples."""
    return {
        "trainer_state": progress,
        "log_metric": lambda name, value: logged.setdefault(str(name), []).append(float(value)),
        "log_extra": lambda column, values: None,
    }


def _as_given(prompt: Prompt) -> str | list[dict[str, Any]]:
    if prompt.is_string or not isinstance(prompt.request, Conversation):
        return prompt.text
    messages = prompt.request.messages
    return [{k: v for k, v in each.items() if k not in _OUR_OWN_KEYS} for each in messages]


def _run_file(file: Path, flag: str) -> ModuleType:
    if not os.path.isfile(file):  # noqa: PTH113 (Path's raises on a long name)
        raise RunError(f"--reward {flag}: there is no file {file}")
    path = file.absolute()
    loader = SourceFileLoader(f"lorapass_reward_{path.stem}", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import its neighbours, but they hide no package.
    try:
        # Not from cached bytecode, which misses an edit within the same second.
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    except _USERS_FAILURES as error:
        raise RunError(f"--reward {flag}: the file {_raised(error, str(path))}") from None
    return module


def _raised(error: BaseException, file: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == file]
    where = f" in line {lines[-1]}" if lines else ""
    return f"raised {type(error).__name__}{where}: {one_line(error)}"


def _rows_of(samples: Sequence[Sample]) -> str:
    first, *others = dict.fromkeys(sample.location for sample in samples)
    more = (f"row {each.row}" if each.file == first.file else str(each) for each in others)
    return ", ".join([str(first), *more])
