"""Replace parts of torch for at most the length of one trace, while Dynamo holds its lock."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensorMode


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute that the class or module `owner` has itself."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def wrapped(
    owner: Any, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Send the calls of a function or method to `wrapper(original, *args, **kwargs)`."""
    original = vars(owner)[name]

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replaced(owner, name, replacement)


@contextlib.contextmanager
def trying_on_fakes() -> Iterator[None]:
    """In the middle of a trace, run code on new fake tensors as it would run without Dynamo."""
    with (
        temporarily_clear_interpreter_stack(),
        replaced(torch.compiler, "_is_compiling_flag", False),
        # A failure is an answer here, and nothing to report.
        replaced(logging.getLogger(FakeTensorMode.__module__), "disabled", True),
        FakeTensorMode(),
    ):
        yield
