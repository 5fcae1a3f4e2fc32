"""The results and gradients of a graph at any point among the passes, computed repeatably."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from lorapass.passes.ir.ops import has_trait, is_checkpoint
from lorapass.passes.ir.printer import input_label
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.runtime.core.int8_backward import allowing_int8
from lorapass.runtime.core.lazy_tensor import computed
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.eager.bound_weight import lazy_weight
from lorapass.runtime.eager.lazy_weight import LazyWeight
from lorapass.runtime.lowering.builder import EagerBuilder
from lorapass.runtime.lowering.linears import lower_experts
from lorapass.runtime.ops.linear.lifted import lifted_expert_linear
from lorapass.runtime.ops.linear.lora_experts import Routing
from lorapass.runtime.random.generators import keeping_random_states

# Keeps small gradients within the range of fp16. A power of two changes no other rounding.
_LOSS_SCALE = 2.0**8


class Outcome(NamedTuple):
    """What one run of a graph gives, by name. An input that it writes to counts as a result."""

    results: dict[str, Tensor]
    gradients: dict[str, Tensor]


def outcome_of(program: Program, inputs: Sequence[Any], noise: float = 0.0) -> Outcome:
    """Run a graph forward and backward. Its inputs, their `.grad` and the random state stay.

    The gradients are those of a fixed random sum of the results. With `noise`, each activation is
    changed by up to that share of itself, as rounding would.
    """
    arguments, trained, written, mask = [], {}, {}, None
    for node, value in zip(program.graph.find_nodes(op="placeholder"), inputs, strict=True):
        name = input_label(node.name)
        name = node.name if name in trained or name in written else name
        if type(value) in (Tensor, nn.Parameter) and value.requires_grad:
            value = trained[name] = value.detach().requires_grad_()
        if _is_written(node):
            value = written[name] = value.clone()
        if name.endswith("attention_mask"):
            mask = value
        arguments.append(value)
    with keeping_random_states(), allowing_int8(False):
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            returned = _Interpreter(program, program.module, noise).run(*arguments)
        values = {f"result {index}": value for index, value in enumerate(returned)} | written
        with torch.enable_grad():
            results = {
                name: _without_padding(computed(value).float(), mask)
                for name, value in values.items()
                if isinstance(value, Tensor) and not isinstance(value, LazyWeight)
            }
            gradients = _gradients(list(results.values()), trained)
    return Outcome({name: value.detach() for name, value in results.items()}, gradients)


def _gradients(results: Sequence[Tensor], trained: dict[str, Tensor]) -> dict[str, Tensor]:
    terms = []
    for number, result in enumerate(results):
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(number))
        terms.append((result * (weights / weights.norm()).to(result.device)).sum())
    if not trained or not any(term.requires_grad for term in terms):
        return {name: torch.zeros_like(value) for name, value in trained.items()}
    total = _LOSS_SCALE * torch.stack([term.cpu() for term in terms]).sum()
    found = torch.autograd.grad(total, list(trained.values()), materialize_grads=True)
    return {name: gradient.float() for name, gradient in zip(trained, found, strict=True)}


def _without_padding(values: Tensor, mask: Any) -> Tensor:
    """`values` with zeros for infinities and for padding, where they are unspecified."""
    if isinstance(mask, Tensor) and mask.ndim == 2 and values.shape[:2] == mask.shape:
        is_real = mask.to(values.device).bool().view(*mask.shape, *[1] * (values.ndim - 2))
        values = values.where(is_real, 0)
    return values.where(~values.isinf(), 0)


def _is_written(node: fx.Node) -> bool:
    return is_tensor(node) and type_of(node).mutated


class _Interpreter(fx.Interpreter):
    """Runs a graph whose weights may not have met their matmuls yet, as eager code does."""

    def __init__(self, program: Program, module: fx.GraphModule, noise: float) -> None:
        super().__init__(module)
        self._program, self._noise, self.extra_traceback = program, noise, False

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if has_trait(node, Trait.WEIGHT):
            return lazy_weight(*args, **kwargs)
        if node.target is lifted_expert_linear and isinstance(args[1], LazyWeight):
            return self._perturbed(node, self._experts(*args))
        if is_checkpoint(node):
            return _Interpreter(self._program, args[0], self._noise).run(*args[1:])
        return self._perturbed(node, super().run_node(node))

    def _experts(self, x: Tensor, stack: LazyWeight, routing: Any, *options: Any) -> Tensor:
        (transposed, dtype), view = options, stack.view_of_weight
        if transposed != view.site.transposed:
            return lifted_expert_linear(x, stack, routing, *options)
        compute_dtype = self._program.target.compute_dtype
        return lower_experts(
            EagerBuilder(), view.site, compute_dtype, x, view.operands, dtype, Routing(*routing)
        )

    def _perturbed(self, node: fx.Node, value: Any) -> Any:
        is_activation = node.op.startswith("call") and type(value) is Tensor and value.requires_grad
        if not self._noise or not is_activation or _is_written(node):
            return value
        # A function of the value, so that the ranks that hold the same one change it alike.
        wobble = (1e4 * value.detach().float()).sin().nan_to_num()
        return (value * (1 + self._noise * wobble)).to(value.dtype)
