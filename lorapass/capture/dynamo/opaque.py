"""A function of tensors as one node of the graph, whose results' shapes are found by dry runs."""

import contextlib
import dis
import logging
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.variables import (
    ConstantVariable,
    NewGlobalVariable,
    SymNodeVariable,
    UserFunctionVariable,
    UserMethodVariable,
)
from torch._dynamo.variables.builder import handle_traced_output
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import FlopCounterMode

from lorapass.capture.dynamo.patching import trying_on_fakes
from lorapass.capture.dynamo.stamping.examples import memory_of, signature
from lorapass.errors import ModelError
from lorapass.runtime.core.op import Declaration
from lorapass.runtime.core.op_costs import OpCost, streamed
from lorapass.runtime.core.traits import Trait

# The values that dry runs give to the dynamic sizes: each size has its own.
_SHORT_RUNS = ((2, 5, 3, 7), (3, 11, 13, 2))
_LONG = 2053
_CONSTANTS = (int, float, str, torch.dtype, torch.device, types.NoneType)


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
    """A `_Result` or a tuple of them and of None, and the costs per element of the operands."""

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

    def describe(self, tx: Any, callee: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """A call's arguments as nodes, their examples, and the function's `_Behaviour`."""
        if type(callee) not in (UserFunctionVariable, UserMethodVariable):
            raise NotOpaque
        function = callee.get_function()
        args = [*callee.self_args(), *args]
        if args and not _reads_self(function.__code__):
            args[0] = ConstantVariable.create(None)
        if not _is_self_contained(function, tx.output.side_effects, set()):
            raise NotOpaque
        nodes = [list(map(_as_argument, args)), {k: _as_argument(v) for k, v in kwargs.items()}]
        examples = tree_map(_example, nodes)
        key = function, torch.is_grad_enabled(), _autocast(), repr(tree_map(_summary, examples))
        if key not in self._known:
            self._known[key] = _infer(function, examples, tx.output.shape_env)
        return nodes, examples, self._known[key]

    def call(self, tx: Any, callee: Any, args: Any, kwargs: Any) -> Any:
        nodes, examples, behaviour = self.describe(tx, callee, args, kwargs)
        inputs, results = tree_leaves(examples), behaviour.results

        def fake(result: _Result | None) -> Tensor | None:
            if result is None:
                return None
            options: Any = {"dtype": result.dtype, "device": result.device}
            empty = torch.empty_permuted(result.shape(inputs), result.dim_order, **options)
            return empty.requires_grad_(result.requires_grad).clone()

        with tx.fake_mode:
            example = tuple(map(fake, results)) if type(results) is tuple else fake(results)
        op = _opaque_op(callee.get_function(), behaviour)
        proxy = tx.output.create_proxy("call_function", op, tuple(nodes[0]), nodes[1])
        return handle_traced_output(example, tx, proxy, {}, None, TensorVariable)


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

    op.__name__ = op.__qualname__ = f"opaque_{function.__code__.co_name.strip('<>_')}"
    vars(op)["declaration"] = Declaration(op.__name__, {}, Trait.NONE, cost=behaviour.cost)
    return op


def _is_self_contained(function: Any, effects: Any, seen: set[Any]) -> bool:
    """Whether it and its module's helpers use no state, which the trace might hold back."""
    seen.add(function)
    code, scope = function.__code__, function.__globals__
    steps = list(_instructions(code))
    if any(step.opname in ("STORE_GLOBAL", "STORE_ATTR") for step in steps):
        return False
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    stored = (
        each
        for key, each in effects.store_attr_mutations.items()
        if isinstance(key, NewGlobalVariable)
    )
    if code.co_freevars or any(names & each.keys() for each in stored):
        return False
    for value in (scope[name] for name in names if name in scope):
        if value in effects and effects.is_modified(effects[value]):
            return False
        if isinstance(value, types.FunctionType) and value.__globals__ is scope:
            if value not in seen and not _is_self_contained(value, effects, seen):
                return False
        elif not (
            callable(value) or isinstance(value, (*_CONSTANTS, types.ModuleType, logging.Logger))
        ):
            return False
    return True


def _reads_self(code: types.CodeType) -> bool:
    """Whether a function uses its first argument. A method that does not is one of tensors."""
    if not code.co_argcount or (name := code.co_varnames[0]) in code.co_cellvars:
        return True
    steps = (step for step in dis.get_instructions(code) if "FAST" in step.opname)
    # One instruction may load two variables.
    return any(name in step.argrepr.split(", ") for step in steps)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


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
        if isinstance(value, _CONSTANTS):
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


def _listed(output: Any) -> tuple[Any, ...]:
    return output if type(output) is tuple else (output,)


def _infer(function: Callable[..., Any], examples: Any, env: Any) -> _Behaviour:
    """Run a function at several sizes. Its costs are taken to grow in step with its operands."""
    # The guard that gave the function away may have replaced a symbol by a number.
    formulas = {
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
        if runs[0].op_count == runs[1].op_count:
            # It works in chunks, of which so far it has made only one.
            short = _SHORT_RUNS[0]
            runs += (run((*short[:i], _LONG, *short[i + 1 :])) for i in range(len(by_size)))
    except Exception as error:
        raise NotOpaque from error
    if len({tuple(each is None for each in _listed(run.output)) for run in runs}) > 1:
        raise NotOpaque
    results = tuple(_result(runs, index, formulas) for index in range(len(_listed(runs[0].output))))
    # In the last run, the largest size is at its largest.
    last = runs[-1]
    return _Behaviour(
        results if type(last.output) is tuple else results[0],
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


class _DryRun(TorchFunctionMode):
    """A call on fake tensors. It fails if the function reads data or any tensor of its own."""

    def __init__(self, function: Any, examples: Any, value_of: Callable[[Any], int]) -> None:
        super().__init__()
        self.value_of, self.op_count = value_of, 0
        # The bytes of each storage that backward needs.
        self.saved: dict[int | None, int] = {}
        with trying_on_fakes():
            args, kwargs = tree_map(self._concrete, examples)
            inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            counter = FlopCounterMode(display=False)
            with self, counter, _noting_saved_tensors(self._save):
                self.output = function(*args, **kwargs)
        self.flops = counter.get_total_flops()
        self.elements = max(sum(each.numel() for each in inputs), 1)
        tensors = [each for each in _listed(self.output) if each is not None]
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
        return func(*args, **(kwargs or {}))
