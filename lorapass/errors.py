"""The errors that lorapass raises on purpose."""

import difflib
from collections.abc import Iterable


class LorapassError(Exception):
    """Bad input or a refusal. The message names the cause."""


class PlanError(LorapassError, ValueError):
    """A setting is invalid, or does not fit the model or the machine."""


class ModelError(LorapassError):
    """A model cannot be found, read or transformed."""


class AdapterError(LorapassError):
    """An adapter cannot be read or written, or belongs to another model."""


class DataError(LorapassError, ValueError):
    """A data file or a batch cannot be trained on."""


class RunError(LorapassError):
    """A run cannot start or go on."""


class PeerError(RunError):
    """Another rank has died, or has not answered in time."""


class StaleResultError(LorapassError, RuntimeError):
    """A lazy result has been overtaken by a write. For autograd, too, that is a `RuntimeError`."""


class PassError(LorapassError):
    """A graph pass broke an invariant: a fault of lorapass, caught before it gave a result."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid name, to append to a message."""
    nearest = difflib.get_close_matches(name, list(valid), n=1, cutoff=0.4)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
