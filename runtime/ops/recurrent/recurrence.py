"""What the recurrent ops share: sequences, states, the choice of code, and the autograd node.

Operands with tokens are `[rows, length, ...]`. Each row is a sequence, unless a `layout` gives the
bounds of packed ones. Each sequence starts from its entry in `state`, or from zeros.

Rows that share a prefix each run over a copy of it, and one of them gives its results.
"""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lorapass.notices import notice
from lorapass.runtime.core.first_order import once_differentiable
from lorapass.runtime.core.op import Op, result_like
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.tensor_type import Shape
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels.by_name import native_family
from lorapass.runtime.kernels.cpu.abi import ACTIVATION_ENCODINGS
from lorapass.runtime.kernels.cpu.recurrent import Ranges, RecurrentOperations, Sweep
from lorapass.runtime.kernels.select import CPU_KERNELS
from lorapass.runtime.memory.heap import new_buffer
from lorapass.runtime.memory.host_copies import to_device
from lorapass.runtime.ops.attention.packing import copied_for_rows
from lorapass.runtime.ops.linear.lora_linears import as_matrix
from lorapass.runtime.ops.linear.site import fp32
from lorapass.runtime.tokens.layout import TokenLayout

# An op's operands before `state`. Those with tokens come first, and others may be None.
Inputs = Sequence[Any]
# The GPU libraries that pip knows by another name.
_DISTRIBUTIONS = {"fla": "flash-linear-attention"}


@dataclass(frozen=True)
class Recurrence(Op):
    """The base of the ops that carry a state along each sequence.

    The result is like the first operand. With `returns_state` the final states, in fp32, follow it.

    Attributes:
        kernel: What runs it, as a `Target` names it.
        compute_dtype: What a GPU library may round the factors of its products to.
        per_token: The names of the operands that have tokens.
    """

    kernel: str
    compute_dtype: torch.dtype
    returns_state: bool
    per_token: ClassVar[tuple[str, ...]]
    traits = Trait.RECURRENT | Trait.RANK_LOCAL | Trait.PURE

    def state_shape(self, inputs: Inputs) -> Shape:
        """That of one sequence's state. The inputs may be tensors or their types."""
        raise NotImplementedError

    def head_dims(self) -> dict[str, int]:
        """The dim of each operand that has the result's dim 2, its heads or channels."""
        raise NotImplementedError

    def in_torch(
        self, inputs: Inputs, state: Tensor | None, lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor | None]:
        """The result and the final states, for rows that hold zeros after their `lengths`."""
        raise NotImplementedError

    def natively(
        self,
        native: RecurrentOperations,
        sweep: Sweep,
        inputs: Inputs,
        result: Tensor,
        needs_grad: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        """Write the matrix `result`. In backward, read it as its gradient, and give the inputs'."""
        raise NotImplementedError

    def run(self, inputs: Inputs, state: Tensor | None, layout: TokenLayout | None) -> Any:
        count = len(self.per_token)
        copies = (copied_for_rows(each, layout, dim=1) for each in inputs[:count])
        inputs = *copies, *inputs[count:]
        x = inputs[0]
        if layout is None or layout.queries is None:
            ranges, in_torch = _whole_rows(int(x.shape[0]), int(x.shape[1])), self.in_torch
        else:
            ranges, in_torch = layout.derived(_packed), self._run_unpacked
        if self.kernel in CPU_KERNELS and x.is_cpu and x.dtype != torch.float64 and x.numel():
            result, final = self._run_natively(inputs, state, ranges)
        else:
            with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
                result, final = in_torch(inputs, state, ranges.lengths)
        if layout is not None and layout.key_sources is not None:
            result = result.index_select(1, layout.derived(_distinct_tokens, x.device))
        result = result.to(x.dtype).contiguous()
        return (result, final) if self.returns_state else result

    def matrices(self, inputs: Inputs) -> list[Tensor]:
        """The inputs that have tokens, with a row for each."""
        return [_by_token(each) for each in inputs[: len(self.per_token)]]

    def inputs_of(self, call: Call) -> list[Any]:
        return [getattr(call, name) for name in list(self.signature)[:-2]]

    def result_type(self, call: Call) -> Any:
        result = result_like(call)
        if not self.returns_state:
            return result
        count = (result if call.state is None else call.state).shape[0]
        shape = (count, *self.state_shape(self.inputs_of(call)))
        return result, result.but(shape=shape, dtype=torch.float32)

    def packed_dims(self, call: Call) -> dict[str, tuple[int, int]] | None:
        """The dims of rows and length in each operand and the result. None if it has a state."""
        if self.returns_state or call.state is not None:
            return None
        return dict.fromkeys((*self.per_token, "result"), (0, 1))

    def _run_natively(self, inputs: Inputs, state: Tensor | None, ranges: Ranges) -> Any:
        count = len(self.per_token)
        tokens = (t if t.dtype in ACTIVATION_ENCODINGS else t.float() for t in inputs[:count])
        return _Recurrence.apply(self, ranges, fp32(state), *tokens, *map(fp32, inputs[count:]))

    def _run_unpacked(self, inputs: Inputs, state: Tensor | None, lengths: Sequence[int]) -> Any:
        """Give each sequence a row. Zeros after its end change the state of no scan."""
        count = len(self.per_token)
        rows = (pad_sequence(t.flatten(0, 1).split(lengths), True) for t in inputs[:count])
        result, final = self.in_torch([*rows, *inputs[count:]], state, lengths)
        packed = torch.cat([row[:length] for row, length in zip(result, lengths, strict=True)])
        return packed.unflatten(0, inputs[0].shape[:2]), final


class _Recurrence(torch.autograd.Function):
    """The native ops' autograd node. Saves the operands: backward finds the states again."""

    @staticmethod
    def forward(
        ctx: Any, op: Recurrence, ranges: Ranges, state: Tensor | None, *inputs: Any
    ) -> tuple[Tensor, Tensor | None]:
        x, final = inputs[0], None
        result = new_buffer(x, x.shape)
        if op.returns_state:
            final = new_buffer(x, (len(ranges), *op.state_shape(inputs)), torch.float32)
        native = native_family(RecurrentOperations, op.kernel)
        sweep = Sweep(ranges, False, state, final=final)
        op.natively(native, sweep, inputs, _by_token(result), [False] * len(inputs))
        ctx.save_for_backward(state, *inputs)
        ctx.op, ctx.ranges = op, ranges
        return result, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_final: Tensor | None) -> tuple[Tensor | None, ...]:
        state, *inputs = ctx.saved_tensors
        state_needs_grad, *needs_grad = ctx.needs_input_grad[2:]
        grad_state = torch.empty_like(state) if state_needs_grad else None
        sweep = Sweep(ctx.ranges, True, state, fp32(grad_final), grad_initial=grad_state)
        native = native_family(RecurrentOperations, ctx.op.kernel)
        found = ctx.op.natively(native, sweep, inputs, _by_token(grad), needs_grad)
        grads = (
            each.reshape(tensor.shape) if is_needed else None
            for each, tensor, is_needed in zip(found, inputs, needs_grad, strict=True)
        )
        return None, None, grad_state, *grads


def gpu_function(x: Tensor, module: str, name: str) -> Any:
    """A function of one of the usual GPU libraries. None if `x` is elsewhere, or it is missing.

    A single token gets None too: their kernels are made for chunks.
    """
    if not x.is_cuda or x.shape[1] < 2:
        return None
    if not _is_installed(package := module.partition(".")[0]):
        notice(
            f"{package} is not installed, so recurrent layers run in plain torch, which is slower "
            f"and takes more memory: `pip install {_DISTRIBUTIONS.get(package, package)}`"
        )
        return None
    return getattr(importlib.import_module(module), name)


def widened(tensor: Tensor) -> Tensor:
    """In fp32, unless it is wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _by_token(tensor: Tensor) -> Tensor:
    return as_matrix(tensor.flatten(2))


def _packed(layout: TokenLayout) -> Ranges:
    origins = layout.queries if layout.key_sources is None else layout.keys
    assert origins is not None
    return Ranges(origins.bounds.tolist())


def _distinct_tokens(layout: TokenLayout, device: torch.device) -> Tensor:
    """Where each packed token lies among the rows' copies."""
    assert layout.queries is not None and layout.keys is not None
    return to_device(torch.searchsorted(layout.keys.tokens, layout.queries.tokens), device)


@functools.lru_cache(maxsize=8)
def _whole_rows(rows: int, length: int) -> Ranges:
    return Ranges([row * length for row in range(rows + 1)])
