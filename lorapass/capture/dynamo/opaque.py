"""A function of tensors as one node of the graph, whose results' shapes are found by dry runs."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import (
    ConstantVariable,
    FunctoolsPartialVariable,
    SymNodeVariable,
    UserFunctionVariable,
    UserMethodVariable,
)
from torch._dynamo.variables.builder import handle_traced_output
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map
from torch.utils.flop_counter import FlopCounterMode

from lorapass.capture.dynamo.bytecode import CONSTANTS, defaults_of, is_self_contained, reads_self
from lorapass.capture.dynamo.patching import trying_on_fakes
from lorapass.capture.dynamo.stamping.examples import memory_of, signature
from lorapass.errors import ModelError
from lorapass.passes.ir.dims import spelt_out
from lorapass.runtime.core.op import Declaration
from lorapass.runtime.core.op_costs import OpCost, streamed
from lorapass.runtime.core.traits import Trait

# The values that dry runs give to the dynamic sizes: each size has its own.
_SHORT_RUNS = ((2, 5, 3, 7), (3, 11, 13, 2))
_LONG = 2053
_HELPERS = (UserFunctionVariable, FunctoolsPartialVariable)


class NotOpaque(Exception):
    """A call cannot be one node."""


class _Result(NamedTuple):
    """A returned tensor. Each size is a number, or the `(input, dim)` whose size it has."""

    sizes: tuple[Any, ...]
    dim_order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def shape(self, inputs: list[Any]) -> list[Any]:
        return [
            size if type(size) is int else _sizes(inputs[size[0]])[size[1]] for size in self.sizes
        ]


class _Behaviour(NamedTuple):
    """A `_Result` or nested tuples of them and of None, and the costs per operand element."""

    results: Any
    saved_bytes: float
    flops: float

    def cost(self, call: Any, rank: Any) -> OpCost:
        elements = sum(tensor.elements for tensor in call.tensors)
        return streamed(call, self.flops * elements, extra=self.saved_bytes * elements)


class OpaqueCalls:
    """What is known of the results of opaque functions, for each kind of arguments."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def describe(
        self, tx: Any, callee: Any, args: Any, kwargs: Any, threshold: int | None = None
    ) -> tuple[Any, Any, Any, Any]:
        """The function, its arguments as nodes, their examples, and its `_Behaviour`.

        A `threshold` is a length at which the function branches. It must then be a selection.
        """
        if type(callee) not in (UserFunctionVariable, UserMethodVariable):
            raise NotOpaque
        function = callee.get_function()
        args = [*callee.self_args(), *args]
        if args and not reads_self(function.__code__):
            args[0] = ConstantVariable.create(None)
        if not is_self_contained(function, tx.output.side_effects, set()):
            raise NotOpaque
        helpers, operands = {}, {}
        # One by one: looking at an argument guards on it, even if the call is then refused.
        for at, given in (*enumerate(args), *kwargs.items()):
            if type(given.realize()) in _HELPERS:
                helpers[at] = _as_helper(tx, given)
            operands[at] = None if at in helpers else _as_argument(given)
        nodes = [[operands[at] for at in range(len(args))], {at: operands[at] for at in kwargs}]
        examples = tree_map(_example, nodes)
        summary = repr((helpers, tree_map(_summary, examples)))
        key = function, torch.is_grad_enabled(), _autocast(), summary
        bound = _with_helpers(function, helpers) if helpers else function
        if key not in self._known:
            self._known[key] = _infer(bound, examples, tx.output.shape_env, threshold)
        return bound, nodes, examples, self._known[key]

    def call(self, tx: Any, callee: Any, args: Any, kwargs: Any, threshold: int | None) -> Any:
        function, nodes, examples, behaviour = self.describe(tx, callee, args, kwargs, threshold)
        inputs, results = tree_leaves(examples), behaviour.results

        def fake(result: _Result | None) -> Tensor | None:
            if result is None:
                return None
            options: Any = {"dtype": result.dtype, "device": result.device}
            empty = torch.empty_permuted(result.shape(inputs), result.dim_order, **options)
            return empty.requires_grad_(result.requires_grad).clone()

        with tx.fake_mode:
            example = tree_map(fake, results, is_leaf=_is_one_result)
        _guard_defaults(callee)
        op = _opaque_op(function, behaviour)
        proxy = tx.output.create_proxy("call_function", op, tuple(nodes[0]), nodes[1])
        return handle_traced_output(example, tx, proxy, {}, None, TensorVariable)


def is_opaque_call(node: fx.Node) -> bool:
    """Whether a node runs a function that `OpaqueCalls` has made one op of."""
    return getattr(node.target, "__module__", None) == __name__


def _opaque_op(function: Callable[..., Any], behaviour: _Behaviour) -> Callable[..., Any]:
    """`function`, with a check of the shapes that the rest of the graph relies on."""
    expected = _listed(behaviour.results)

    def op(*args: Any, **kwargs: Any) -> Any:
        output = function(*args, **kwargs)
        inputs = tree_leaves([list(args), kwargs])
        shapes = [each if each is None else list(each.shape) for each in _listed(output)]
        if shapes != [each and each.shape(inputs) for each in expected]:
            raise ModelError(
                f"{function.__name__}() returned the shapes {shapes}, which do not follow from its "
                "inputs' as they did for other lengths: decorate it with torch.compiler.disable"
            )
        return output

    op.__name__ = op.__qualname__ = f"opaque_{function.__name__.strip('<>_')}"
    vars(op)["declaration"] = Declaration(op.__name__, {}, Trait.NONE, cost=behaviour.cost)
    return op


def _guard_defaults(callee: Any) -> None:
    """Dynamo guards only the code, which functions with other defaults may share."""
    if defaults_of(callee.get_function()) and (source := callee.get_source()) is not None:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def _as_helper(tx: Any, variable: Any) -> Any:
    """A function that is passed as an argument, or a constant that a partial one binds."""
    variable = variable.realize()
    if type(variable) is FunctoolsPartialVariable:
        function, *args = (_as_helper(tx, each) for each in (variable.func, *variable.args))
        keywords = {name: _as_helper(tx, each) for name, each in variable.keywords.items()}
        return functools.partial(function, *args, **keywords)
    if type(variable) is UserFunctionVariable:
        if not is_self_contained(variable.get_function(), tx.output.side_effects, set()):
            raise NotOpaque
        _guard_defaults(variable)
        return variable.get_function()
    value = _as_argument(variable)
    if any(isinstance(each, fx.Proxy) for each in tree_leaves(value)):
        raise NotOpaque
    return value


def _with_helpers(function: Any, helpers: dict[Any, Any]) -> Callable[..., Any]:
    """`function` with `helpers` for the arguments at their positions or names."""

    def bound(*args: Any, **kwargs: Any) -> Any:
        positional = (helpers.get(at, each) for at, each in enumerate(args))
        return function(*positional, **{at: helpers.get(at, each) for at, each in kwargs.items()})

    bound.__name__ = function.__name__
    return bound


def _as_argument(variable: Any) -> Any:
    variable = variable.realize()
    if type(variable) in (TensorVariable, SymNodeVariable):
        proxy = variable.as_proxy()
        # Within the op, passes could not fuse a linear.
        is_weight = "site_weight" in str(proxy.node.target)
        if is_weight or (variable.is_tensor() and memory_of(_example(proxy)) is None):
            raise NotOpaque
        return proxy
    if isinstance(variable, BaseListVariable) and variable.python_type() in (tuple, list):
        return variable.python_type()(map(_as_argument, variable.items))
    if variable.is_python_constant():
        value = variable.as_python_constant()
        if isinstance(value, CONSTANTS):
            return value
    raise NotOpaque


def _example(value: Any) -> Any:
    return value.node.meta["example_value"] if isinstance(value, fx.Proxy) else value


def _summary(value: Any) -> str:
    return repr(signature(value) if isinstance(value, Tensor) else value)


def _autocast() -> Hashable:
    return tuple(
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    )


def _sizes(value: Any) -> Any:
    return value.shape if isinstance(value, Tensor) else (value,)


def _is_one_result(value: Any) -> bool:
    return type(value) is not tuple


def _listed(output: Any) -> list[Any]:
    return tree_leaves(output, _is_one_result)


def _infer(
    function: Callable[..., Any], examples: Any, env: Any, threshold: int | None
) -> _Behaviour:
    """Run a function at several sizes. Its costs are taken to grow in step with its operands."""
    # The guard that gave the function away may have replaced a symbol by a number.
    formulas: dict[tuple[int, int], Any] = {
        (index, dim): size.node._expr
        for index, value in enumerate(tree_leaves(examples))
        for dim, size in enumerate(_sizes(value))
        if isinstance(size, torch.SymInt)
    }
    equal = {old: new for old, new in env.replacements.items() if not new.is_number}
    symbols = {s for each in formulas.values() for s in each.xreplace(equal).free_symbols}
    by_size = sorted(
        symbols, key=lambda symbol: (env.backed_var_to_val.get(symbol, 0), symbol.name)
    )
    if not 0 < len(by_size) <= len(_SHORT_RUNS[0]):
        raise NotOpaque

    def run(values: tuple[int, ...]) -> "_DryRun":
        known = dict(zip(by_size, values, strict=False))
        return _DryRun(function, examples, lambda e: int(e.xreplace(equal).xreplace(known)))

    try:
        runs = list(map(run, _SHORT_RUNS))
        if threshold is not None and not runs[0].is_selection:
            raise NotOpaque
        if threshold is not None or runs[0].op_count == runs[1].op_count:
            # So far it has taken one branch, or made one chunk.
            short, long = _SHORT_RUNS[0], _LONG + 2 * (threshold or 0)
            runs += (run((*short[:i], long, *short[i + 1 :])) for i in range(len(by_size)))
        elif any(each.overshoots for each in runs):
            # The slice gives all of a short input, and would give only a part of a long one.
            raise NotOpaque
    except Exception as error:
        raise NotOpaque from error
    if len({tree_map(lambda each: each is None, run.output) for run in runs}) > 1:
        raise NotOpaque
    outputs, structure = tree_flatten(runs[0].output, _is_one_result)
    results = [_result(runs, index, formulas) for index in range(len(outputs))]
    # In the last run, the largest size is at its largest.
    last = runs[-1]
    return _Behaviour(
        structure.unflatten(results),
        sum(last.saved.values()) / last.elements,
        last.flops / last.elements,
    )


def _result(runs: list["_DryRun"], index: int, formulas: dict[Any, Any]) -> _Result | None:
    tensors = [_listed(run.output)[index] for run in runs]
    if (first := tensors[0]) is None:
        return None
    if len({(each.ndim, each.dtype, each.requires_grad) for each in tensors}) > 1:
        raise NotOpaque

    def sources(dim: int) -> Iterator[Any]:
        seen = [tensor.shape[dim] for tensor in tensors]
        if len(set(seen)) == 1:
            yield seen[0]
        for position, size in formulas.items():
            if [run.value_of(size) for run in runs] == seen:
                yield position
        raise NotOpaque

    sizes = tuple(next(sources(dim)) for dim in range(first.ndim))
    order = tuple(sorted(range(first.ndim), key=lambda dim: -tensors[1].stride(dim)))
    return _Result(sizes, order, first.dtype, first.device, first.requires_grad)


@contextlib.contextmanager
def _noting_saved_tensors(note: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Dynamo suspends such hooks while it traces an op."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


def _overshoots(tensor: Tensor, index: Any) -> bool:
    entries = [each for each in spelt_out(index, tensor.ndim) or () if each is not None]
    return any(
        type(bound) is int and abs(bound) > size
        for entry, size in zip(entries, tensor.shape, strict=False)
        if isinstance(entry, slice)
        for bound in (entry.start, entry.stop)
    )


class _RandomOps(TorchDispatchMode):
    """Notes whether any op draws random numbers."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


class _DryRun(TorchFunctionMode):
    """A call on fake tensors. It fails if the function reads data or any tensor of its own."""

    def __init__(self, function: Any, examples: Any, value_of: Callable[[Any], int]) -> None:
        super().__init__()
        self.value_of, self.op_count = value_of, 0
        # Whether a slice, such as `[:, -16:]`, reaches beyond its dim.
        self.overshoots = False
        # The bytes of each storage that backward needs.
        self.saved: dict[int | None, int] = {}
        with trying_on_fakes():
            args, kwargs = tree_map(self._concrete, examples)
            leaves, structure = tree_flatten((args, kwargs))
            inputs = [each for each in leaves if isinstance(each, Tensor)]
            counter, random_ops = FlopCounterMode(display=False), _RandomOps()
            with self, random_ops, counter, _noting_saved_tensors(self._save):
                self.output = function(*args, **kwargs)
        leaves_now, structure_now = tree_flatten((args, kwargs))
        if structure_now != structure or any(map(operator.is_not, leaves, leaves_now)):
            # It writes to a list, of which the op would get a copy.
            raise NotOpaque
        if random_ops.seen and not any(each.requires_grad for each in inputs):
            # Each stage of a pipeline may compute for itself what depends on no weight.
            raise NotOpaque
        self.flops = counter.get_total_flops()
        self.elements = max(sum(each.numel() for each in inputs), 1)
        tensors = [each for each in _listed(self.output) if each is not None]
        # Indices chosen by scores, as in top-k: there is nothing in it for a pass to rewrite.
        self.is_selection = any(each.is_floating_point() for each in inputs) and all(
            each.dtype in (torch.int32, torch.int64) for each in tensors
        )
        memories = [memory_of(each) for each in (*tensors, *inputs)]
        is_shared = None in memories or len(set(memories)) < len(memories)
        if not tensors or is_shared or any(each._version for each in inputs):
            raise NotOpaque

    def _save(self, tensor: Tensor) -> Tensor:
        self.saved[memory_of(tensor)] = tensor.untyped_storage().nbytes()
        return tensor

    def _concrete(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape = list(map(self._concrete, value.shape))
            empty = torch.empty(shape, dtype=value.dtype, device=value.device)
            return empty.requires_grad_(value.requires_grad).clone()
        return self.value_of(value.node._expr) if isinstance(value, torch.SymInt) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op_count += 1
        if func is Tensor.__getitem__:
            self.overshoots |= _overshoots(*args)
        return func(*args, **(kwargs or {}))
