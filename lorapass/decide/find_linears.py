"""Find a model's linears: by their class, and by what a dry run sees the model do."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch import nn

from lorapass.capture.dry_run import DryRunError, dry_run
from lorapass.capture.example_inputs import guess_examples
from lorapass.capture.graph_modules.layers import WAS_ATTENTION
from lorapass.passes.analysis.weight_usage import Usage, parameter_usage
from lorapass.runtime.torch_internals import tree_leaves

HEAD = "it is the output head"
ROUTER = "it routes tokens to experts"
_HEAD_WORDS = ("head", "classifier", "score")


@dataclass(frozen=True)
class Linear:
    """A weight that the model multiplies its activations by.

    `parameter` is its path, and `shared_as` its first path, which differs if it is tied.
    `reason_to_keep` says why it must stay unquantized and out of "all-linear". A stack of experts
    has that many `experts`, each of this `shape`.
    """

    name: str
    parameter: str
    shared_as: str
    shape: tuple[int, int]
    transposed: bool
    reason_to_keep: str | None
    usage: Usage | None
    experts: int = 0


def find_linears(weightless: nn.Module, usages: Mapping[str, Usage]) -> list[Linear]:
    """The linears, in the order of their modules. `usages` is by each parameter's first path."""
    first_path = {id(parameter): name for name, parameter in weightless.named_parameters()}
    embeddings = {
        id(m.weight): m.weight for m in weightless.modules() if isinstance(m, nn.Embedding)
    }
    vocabularies = {len(weight) for weight in embeddings.values()}
    declared_head = _declared_head(weightless)
    linears = []
    for path, module, attribute, weight in _matrices(weightless):
        usage = usages.get(first_path[id(weight)])
        if weight.ndim == 3:
            transposed = _only_layout(usage)
        else:
            transposed = _layout(module, attribute, usage, id(weight) in embeddings)
        if transposed is None:
            continue
        parameter = f"{path}.{attribute}".lstrip(".")
        rows, cols = weight.shape[-2:][:: -1 if transposed else 1]
        experts = len(weight) if weight.ndim == 3 else 0
        name = path if attribute == "weight" and path and not experts else parameter
        reason = None
        if module is declared_head or _acts_as_head(name, usage, rows in vocabularies):
            reason = HEAD
        elif usage is not None and usage.routes:
            reason = ROUTER
        elif id(weight) in embeddings:
            reason = "its weight is tied to an embedding"
        elif vars(module).get(WAS_ATTENTION):
            reason = "the original model's nn.MultiheadAttention takes no adapter there"
        shared_as = first_path[id(weight)]
        linears.append(
            Linear(name, parameter, shared_as, (rows, cols), transposed, reason, usage, experts)
        )
    aliases = _aliases(weightless, linears)
    return [_kept_for_alias(linear, aliases) for linear in linears]


def _aliases(weightless: nn.Module, linears: list[Linear]) -> dict[str, str]:
    """By a matrix's first path, a path at which it is held as no linear's weight."""
    first_path = {id(parameter): name for name, parameter in weightless.named_parameters()}
    held = (
        (first_path[id(weight)], f"{path}.{attribute}".lstrip("."))
        for path, _, attribute, weight in _matrices(weightless)
    )
    known = {linear.parameter for linear in linears}
    return {shared_as: path for shared_as, path in held if path not in known}


def _kept_for_alias(linear: Linear, aliases: Mapping[str, str]) -> Linear:
    if linear.reason_to_keep or linear.shared_as not in aliases:
        return linear
    return replace(linear, reason_to_keep=f"its weight is also {aliases[linear.shared_as]}")


def loose_references(weightless: nn.Module, linears: list[Linear]) -> Iterator[tuple[str, str]]:
    """Lists, tuples and dicts that hold a linear's weight: their path, and the linear's name."""
    names = {id(weightless.get_parameter(linear.parameter)): linear.name for linear in linears}
    for path, module in weightless.named_modules():
        for attribute, value in vars(module).items():
            if attribute != "_parameters" and isinstance(value, list | tuple | dict):
                held = (names[id(leaf)] for leaf in tree_leaves(value) if id(leaf) in names)
                if name := next(held, None):
                    yield f"{path}.{attribute}".lstrip("."), name


def dry_run_submodules(weightless: nn.Module) -> dict[str, Usage]:
    """When the whole model cannot be run: the usage of bare matrices, from their owners alone."""
    usages = {}
    for path, module, attribute, _ in _matrices(weightless):
        if path and _layout_by_class(module, attribute) is None and not _is_table(module):
            try:
                found = parameter_usage(dry_run(module, guess_examples(module)).program)
            except DryRunError:
                continue
            if usage := found.get(attribute):
                usages[f"{path}.{attribute}"] = Usage(usage.layouts, usage.has_other_use)
    return usages


def _matrices(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    for path, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            if parameter.ndim in (2, 3) and parameter.is_floating_point():
                yield path, module, attribute, parameter


def _layout(module: nn.Module, attribute: str, usage: Usage | None, is_table: bool) -> bool | None:
    """Whether this linear's weight is `[in, out]`. None if it is no linear."""
    if (known := _layout_by_class(module, attribute)) is not None:
        return known
    if is_table or usage is None or usage.has_other_use or usage.is_looked_up:
        return None
    return _only_layout(usage)


def _only_layout(usage: Usage | None) -> bool | None:
    return next(iter(usage.layouts)) if usage is not None and len(usage.layouts) == 1 else None


def is_linear_by_class(module: nn.Module) -> bool:
    return _layout_by_class(module, "weight") is not None


def _layout_by_class(module: nn.Module, attribute: str) -> bool | None:
    if attribute != "weight":
        return None
    if isinstance(module, nn.Linear):
        return False
    is_conv1d = any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
    return True if is_conv1d and hasattr(module, "nf") else None


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _declared_head(model: nn.Module) -> nn.Module | None:
    getter = getattr(model, "get_output_embeddings", None)
    return getter() if callable(getter) else None


def _acts_as_head(name: str, usage: Usage | None, spans_vocabulary: bool) -> bool:
    """Whether a linear is a head: it feeds the loss, or is returned as a vocabulary or by name."""
    is_named_so = name.rpartition(".")[2].endswith(_HEAD_WORDS)
    if usage is None:
        return is_named_so
    return usage.feeds_loss or (usage.is_returned and (spans_vocabulary or is_named_so))
