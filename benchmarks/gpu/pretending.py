"""Fake CUDA tensors on a machine without a GPU. This changes torch, so it needs its own process.

The host's tensors stay real. A fake one has no values, but torch refuses to mix it with the host's
as it would on a GPU, and every op that would make the host wait for a GPU is counted.
"""

import collections
import contextlib
import ctypes
import traceback
import types
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import FunctionCtx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lorapass.runtime.ops.attention import flash

GPU = torch.device("cuda", 0)
aten = torch.ops.aten
_CUDA, _META = 1, 14  # c10::DeviceType
_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"
_GIVE_NUMBERS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
_SIZED_BY_VALUES = (aten.nonzero.default, aten.masked_select.default, aten.bincount.default)
# They allocate, or change what the host knows of a tensor. So do all views.
_NO_LAUNCH = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.squeeze_, aten.unsqueeze_, aten.set_),
}
# Flash attention's backward has three kernels, and two sums where heads share keys. The
# variable-length forward zeroes a small tensor too.
_SEVERAL_LAUNCHES = {
    "aten._scaled_dot_product_flash_attention_backward.default": 5,
    "torch_attn._varlen_attn.default": 2,
    "torch_attn._varlen_attn_backward.default": 5,
    # These fill a tensor with zeros, and then write a part of it.
    "aten.slice_backward.default": 2,
    "aten.select_backward.default": 2,
}
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


class PretendGpu(TorchDispatchMode):
    """`waits` has the line of each wait for the GPU, and `ops` each op that ran on it.

    `launches` counts those ops that do any work there: kernels, copies and fills.
    """

    def __init__(self):
        super().__init__()
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self.waits, self.ops, self.largest_mask = [], [], 0
        self.launches = collections.Counter()
        self.next_read = None

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        fakes = [each for each in tensors if isinstance(each, FakeTensor)]
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        target = kwargs.get("device") or (GPU if fakes else None)
        if not fakes and (target is None or target.type != "cuda"):
            return func(*args, **kwargs)
        if func in _GIVE_NUMBERS:
            self.wait(func)
            return True if fakes[0].dtype == torch.bool or len(fakes) > 1 else 1
        if target.type == "cpu":
            return self._read(func, args[0], kwargs)
        if func in (aten._to_copy.default, aten.copy_.default) and len(fakes) < len(tensors):
            assert func is aten._to_copy.default or args[0].is_cuda, "copied into the host's"
            if not (kwargs.get("non_blocking") or any(each is True for each in args)):
                self.wait(func)
        if func in _SIZED_BY_VALUES or (func in _INDEXING and _index_waits(args[1])):
            self.wait(func)
        if func is not aten._to_copy.default and func is not aten.copy_.default:
            on_host = [t for t in tensors if t.ndim and not isinstance(t, FakeTensor)]
            assert not on_host or func in _INDEXING, f"{func} mixes the host's tensors in"
        self.ops.append(str(func))
        with self.fakes:
            # torch 2.11 has this product for real tensors only.
            result = kwargs["out"] if func is aten.addmm.dtype_out else func(*args, **kwargs)
        is_empty = isinstance(result, torch.Tensor) and not result.numel()
        if not (func.is_view or func.overloadpacket in _NO_LAUNCH or is_empty):
            self.launches[str(func)] += _SEVERAL_LAUNCHES.get(str(func), 1)
        if isinstance(result, torch.Tensor) and result.dtype == torch.bool and result.ndim == 4:
            self.largest_mask = max(self.largest_mask, result.numel())
        return result

    def wait(self, what):
        for frame in reversed(traceback.extract_stack()):
            if "/pipelining/" in frame.filename:
                return self.waits.append(f"{what} in torch's pipelining")
            if "/torch/" not in frame.filename and frame.filename != __file__:
                return self.waits.append(f"{what} in {Path(frame.filename).name}:{frame.lineno}")

    def _read(self, func, source, kwargs):
        if func is aten._to_copy.default:
            self.wait(func)
        values, self.next_read = self.next_read, None
        dtype = kwargs.get("dtype") or source.dtype
        return torch.ones(source.shape, dtype=dtype) if values is None else values


def _index_waits(indices):
    return any(i is not None and (i.dtype == torch.bool or not i.is_cuda) for i in indices)


@contextlib.contextmanager
def pretending(capability=(9, 0), memory=2**34):
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(library, _GUARDS)
    guards[_CUDA] = guards[_META]  # One that does nothing. A build for CPUs has none.
    mode = PretendGpu()
    answers = {
        "_lazy_init": None,
        "current_device": 0,
        "current_stream": types.SimpleNamespace(cuda_stream=0),
        "get_device_capability": capability,
        "get_device_name": "a pretended GPU",
        "get_device_properties": types.SimpleNamespace(
            uuid="pretended",
            major=capability[0],
            minor=capability[1],
            memory_clock_rate=2619000,
            memory_bus_width=5120,
        ),
        "mem_get_info": (memory, memory),
        "get_rng_state": None,
        "set_rng_state": None,
        "memory_allocated": 0,
        "memory_reserved": 0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch._C._set_only_lift_cpu_tensors(True)  # Or `torch.tensor` would pass the mode by.
    torch.Tensor.pin_memory = lambda tensor: tensor
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    torch.autograd.backward = _backward
    # torch does not tell what a `Function` has set.
    FunctionCtx.set_materialize_grads = lambda ctx, value: setattr(ctx, "wants_zeros", value)
    flash.has_flash = lambda query, *_: query.itemsize == 2 and capability >= (8, 0)
    flash.F = types.SimpleNamespace(scaled_dot_product_attention=_attention)
    _record_launches(mode)
    with mode:
        yield mode


def _attention(query, key, value, mask=None, *, is_causal, scale, enable_gqa):
    """A build of torch for CPUs would never choose flash attention."""
    if mask is None and flash.has_flash(query, key, value):
        kernel = aten._scaled_dot_product_flash_attention
        return kernel(query, key, value, is_causal=is_causal, scale=scale)[0]
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _record_launches(mode):
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def run(program, *arguments, **named):
        devices = {each.device for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)}
        assert devices == {GPU}, f"{program.fn.__name__} got tensors on {devices}"
        mode.ops.append(f"triton.{program.fn.__name__}")
        mode.launches[mode.ops[-1]] += 1

    InterpretedFunction.run = JITFunction.run = run


def _backward(tensors, grad_tensors=None, *_, **__):
    """torch's engine asks the driver for streams, so this calls the nodes in its place."""
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    incoming = {}
    for tensor, grad in zip(tensors, grad_tensors or [None] * len(tensors), strict=True):
        grad = torch.ones_like(tensor) if grad is None else grad
        incoming.setdefault(tensor.grad_fn, {})[tensor.output_nr] = grad
    nodes, waiting = set(incoming), list(incoming)
    while waiting:
        found = {node for node, _ in waiting.pop().next_functions if node is not None} - nodes
        nodes |= found
        waiting += found
    order = sorted(nodes, key=lambda node: (hasattr(node, "variable"), -node._sequence_nr()))
    with torch.no_grad():
        for node in (node for node in order if node in incoming):
            grads = [incoming[node].get(place) for place in range(len(node._input_metadata))]
            if hasattr(node, "variable"):
                _accumulate(node.variable, grads[0])
                continue
            results = _call(node, grads)
            for (source, place), grad in zip(*_with_edges(node, results), strict=True):
                if source is not None and grad is not None:
                    grad = _fitted(grad, source._input_metadata[place])
                    earlier = incoming.setdefault(source, {}).get(place)
                    incoming[source][place] = grad if earlier is None else earlier + grad


def _call(node, grads):
    """A `Function` gets zeros for a missing gradient, unless it declines them."""
    if not hasattr(node, "apply"):
        return node(*grads)
    if getattr(node, "wants_zeros", True):
        grads = [
            torch.zeros(wanted.shape, dtype=wanted.dtype, device=GPU) if grad is None else grad
            for grad, wanted in zip(grads, node._input_metadata, strict=True)
        ]
    return node.apply(*grads)


def _accumulate(parameter, grad):
    assert grad.device == parameter.device
    grad = grad if parameter.grad is None else parameter.grad.add_(grad)
    parameter.grad = grad.contiguous()


def _fitted(grad, wanted):
    assert grad.device == GPU
    grad = grad if list(grad.shape) == list(wanted.shape) else grad.sum_to_size(wanted.shape)
    return grad.to(wanted.dtype)


def _with_edges(node, results):
    """A `Function` gives a result for each argument, but has an edge only for each tensor."""
    results = results if isinstance(results, tuple) else (results,)
    if not hasattr(node, "apply"):
        return node.next_functions, results
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    needed = zip(results, node.needs_input_grad, strict=False)
    return edges, [grad for grad, is_needed in needed if is_needed]
