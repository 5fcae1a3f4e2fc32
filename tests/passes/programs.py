"""Programs from small functions, in milliseconds and without Dynamo, to test one pass on.

    change = rewrite(lambda x: x.float() + 1, [tensor(2, 3)], Simplify())
    assert (change.before, change.after) == (["float", "add"], ["add"])

`rewrite` also checks that the new graph gives the function's results and gradients.
"""

import inspect
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from lorapass.passes.canonicalize.lift_linears import LiftLinears
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.printer import format_program
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.target import Target
from lorapass.passes.ir.values import annotate
from lorapass.passes.lower.lower_linears import LowerLinears
from lorapass.passes.manager import run_passes
from lorapass.runtime.core.lazy_tensor import computed
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.sharding import Sharding, TpGroup
from lorapass.runtime.kernels.quantize import quantize
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.quant.registry import weight_format

CPU, GPU = Target(kernel="portable"), Target("cuda", "triton", torch.bfloat16)
# The passes after which each linear is a `lora_linears`.
LOWERING = (LiftLinears(), LowerLinears())


def tensor(*shape, dtype=torch.float32):
    """A random activation. The same shape gives the same values."""
    generator = torch.Generator().manual_seed(hash(shape) % 2**32)
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def frozen(*shape, dtype=torch.float32):
    """A random weight that is not trained."""
    return nn.Parameter(tensor(*shape, dtype=dtype).detach() / 4, requires_grad=False)


class BoundLinear:
    """A linear with an adapter, as `transform` leaves it. On tensors it is plain autograd.

    With a `role`, it is the first rank's shard of two, and its graph cannot be run.
    """

    def __init__(self, inputs, outputs, quant="nf4", role=None, dora=False):
        format = weight_format(quant, outputs, inputs)
        self.site = Site(format, scale=2.0, precision="fp32")
        stored = frozen(outputs, inputs)
        self.stored = stored if quant == "none" else quantize(stored.data, format)
        self.base = format.decode(self.stored)
        self.a, self.b = (nn.Parameter(tensor(*s).data / 4) for s in ((2, inputs), (outputs, 2)))
        self.rescale = nn.Parameter(1 + tensor(outputs).data / 8) if dora else None
        if role is not None:
            size = outputs if role == "column" else inputs
            halves = (((0, size // 2),), ((size // 2, size),))
            self.site = self.site.sharded(Sharding(role, size, halves, TpGroup((0, 1), 0, "on")))
            self.stored = torch.zeros(self.site.format.stored_shape, dtype=torch.uint8)

    def weight(self, x):
        """Its weight, in the graph that `x` belongs to."""
        if isinstance(x, Tensor):
            merged = self.base + self.site.scale * self.b @ self.a
            return merged if self.rescale is None else merged * self.rescale[:, None]
        site_weight, site = torch.ops.lorapass.site_weight.default, self.site.encode()
        arguments = (self.stored, self.a, self.b, None, site, torch.float32, self.rescale)
        return x.tracer.create_proxy("call_function", site_weight, arguments, {})

    def __call__(self, x):
        return F.linear(x, self.weight(x))


def program_of(function, inputs, target=CPU):
    """The program of `function`, and its inputs: these, then the tensors that it closes over."""
    recorder = _Recorder()
    names = inspect.signature(function).parameters
    arguments = [recorder.input(name, value) for name, value in zip(names, inputs, strict=True)]
    with recorder:
        results = function(*arguments)
    recorder.graph.output(recorder.create_arg(_as_tuple(results)))
    module = fx.GraphModule(nn.Module(), recorder.graph)
    values = [recorder.values[node] for node in module.graph.find_nodes(op="placeholder")]
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with FakeTensorMode() as mode:
        interpreter.run(*map(mode.from_tensor, values))
    annotate(interpreter.env)
    for node, example in interpreter.env.items():
        node.meta["example_value"] = example
    return Program(module, target=target), values


class _Recorder(fx.proxy.GraphAppendingTracer, TorchFunctionMode):
    """Records ops as Dynamo does: every tensor is an input, and `no_grad` is a pair of ops."""

    def __init__(self):
        super().__init__(fx.Graph())
        self.values = {}  # The tensor of each input.

    def input(self, name, value):
        last = next(reversed(self.values), None)
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            node = self.graph.placeholder(name)
        self.values[node] = value
        return self.proxy(node)

    def create_arg(self, value):
        if not isinstance(value, Tensor):
            return super().create_arg(value)
        known = (node for node, each in self.values.items() if each is value)
        return next(known, None) or self.input(f"tensor_{len(self.values)}", value).node

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch._C._set_grad_enabled:
            self.graph.call_function(func, args)
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Change:
    """What the last pass did. `before` and `after` are the names of the graph's ops, in order."""

    program: Program
    before: list[str]
    after: list[str]
    is_nothing: bool

    @property
    def reasons(self):
        """Why the passes left things alone, as one text."""
        return "\n".join(skip.reason for skip in self.program.skipped)

    @property
    def own_ops(self):
        """The names of lorapass's own ops in the new graph."""
        return [op_name(node) for node in self.program.nodes if isinstance(node.target, Op)]

    def nodes(self, name):
        return [node for node in self.program.nodes if op_name(node) == name]


def rewrite(function, inputs, *passes, target=CPU, variant=None, tolerance=1e-5, runs=True):
    """Run `passes` on the program of `function`. If it `runs` here, compare it with `function`."""
    program, values = program_of(function, inputs, target)
    program.variant = variant or program.variant
    run_passes(program, passes[:-1])
    before, text = ops_of(program), format_program(program)
    run_passes(program, passes[-1:])
    if runs:
        graph = fx.GraphModule(program.module, program.graph)
        found = _results_and_gradients(lambda: graph(*values), values)
        expected = _results_and_gradients(lambda: function(*inputs), values)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    return Change(program, before, ops_of(program), format_program(program) == text)


def ops_of(program):
    calls = (node for node in program.nodes if node.op.startswith("call"))
    return [op_name(node) or getattr(node.target, "__name__", node.target) for node in calls]


def _results_and_gradients(run, inputs):
    torch.manual_seed(1)
    results = [computed(result) for result in _as_tuple(run())]
    total = sum((result * torch.randn(result.shape)).sum() for result in results)
    trained = [value for value in inputs if value.requires_grad]
    return results, torch.autograd.grad(total, trained, materialize_grads=True)


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
