"""Find the user's forward hooks that change values. They might mix rows, which no dry run shows."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from lorapass.capture.synthetic_run import users_hooks
from lorapass.errors import PlanError
from lorapass.runtime.torch_internals import tree_leaves
from lorapass.utils.loss_output import find_loss


class Hook(NamedTuple):
    """A user's forward hook: `table[key]`, on the module at `path`."""

    path: str
    table: dict[int, Any]
    key: int


def hooks_of_submodules(model: nn.Module) -> list[Hook]:
    return [
        Hook(path, table, key)
        for path, module in model.named_modules()
        for table, key in users_hooks(module)
        if path
    ]


def changing_hooks(hooks: list[Hook], run: Callable[[], Any]) -> set[int]:
    """The keys of the `hooks` that replace a tensor or write to one, during an untraced `run`."""
    found: set[int] = set()

    def watched(key: int, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        before = _marks(given)
        result = hook(module, *given)
        # A hook hands back the last thing that it is given, or else all its module's arguments.
        is_same = result is None or _marks(result) in (_marks(given[-1]), before)
        if not is_same or _marks(given) != before:
            found.add(key)
        return result

    originals = [table[key] for _, table, key in hooks]
    for (_, table, key), original in zip(hooks, originals, strict=True):
        table[key] = functools.partial(watched, key, original)
    try:
        run()
    finally:
        for (_, table, key), original in zip(hooks, originals, strict=True):
            if key in table:  # A hook may remove itself.
                table[key] = original
    return found


@contextlib.contextmanager
def refusing_changed_calls(model: nn.Module) -> Iterator[None]:
    """A context that refuses hooks on the model itself which change its inputs or its loss."""
    # Holding the values keeps their ids unique.
    noted: list[tuple[Any, Any]] = []

    def note(values: Any) -> None:
        noted.append((tree_leaves(values), _marks(values)))

    def compare(values: Any, what: str) -> None:
        if _marks(values) != noted.pop()[1]:
            raise PlanError(
                f"a forward hook replaces the model's {what}, and dp and microbatches might change "
                "the result: leave them at 1, or do that in the model's forward"
            )

    with contextlib.ExitStack() as added:
        if model._forward_pre_hooks:
            add = functools.partial(model.register_forward_pre_hook, with_kwargs=True)
            added.enter_context(add(lambda _, *inputs: note(inputs), prepend=True))
            added.enter_context(add(lambda _, *inputs: compare(inputs, "inputs")))
        if model._forward_hooks:
            add = functools.partial(model.register_forward_hook)
            added.enter_context(add(lambda *call: note(find_loss(call[-1])), prepend=True))
            added.enter_context(add(lambda *call: compare(find_loss(call[-1]), "loss")))
        yield


def _marks(values: Any) -> list[tuple[int, int]]:
    """Which tensors they hold, and how often each has been written to."""
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return [(id(each), 0 if each.is_inference() else each._version) for each in tensors]
