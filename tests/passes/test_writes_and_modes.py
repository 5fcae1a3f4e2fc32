"""The standard passes keep what writes in place and `inference_mode` do, as Dynamo traces them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lorapass.compiler.compile import compile_program, program_from_dynamo
from lorapass.config.plan import Plan
from lorapass.passes.ir.program import Variant
from tests.passes.programs import CPU, frozen, tensor
from tests.support.reference import relative_error

LABELS = torch.arange(6)


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = frozen(8, 8), nn.Parameter(frozen(8, 8).flip(0), False)
        self.register_buffer("mean", torch.linspace(-1, 1, 8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        return self.function(self, F.linear(x, self.first))


def sibling_in_inference_mode(m, x):
    with torch.inference_mode():
        teacher = F.linear(x, m.first)
    return F.linear(x, m.second) + teacher


def view_in_inference_mode(m, x):
    with torch.inference_mode():
        flat = x.view(6, 8)
    return F.linear(flat, m.second).view(2, 3, 8) + x


def write_in_inference_mode(m, x):
    y = x * 2
    with torch.inference_mode():
        y.mul_(3)
    return y.sin()


def write_to_data(m, x):
    y = F.linear(x, m.first).detach()
    x.data.mul_(3)
    return y + F.linear(x, m.second)


def assigned_data(m, x):
    early = (m.mean + 1).tanh()
    m.mean.data = m.mean * 3 + 2
    return (early + x) * (m.mean + 1).tanh()


def detached_in_place(m, x):
    y = F.linear(x, m.first)
    x.detach_()
    return y + F.linear(x, m.second)


def reshaped_in_place(m, x):
    x.unsqueeze_(1).transpose_(0, 2)
    return F.linear(x, m.second)


def running_statistics(m, x):
    early = (x + m.mean) * 2
    y = F.batch_norm(x.view(6, 8), m.mean, m.variance, training=True, momentum=0.9)
    return early.tanh() * y.view(2, 3, 8)


def permuted_gate(x):
    return F.silu(x.transpose(0, 1)) * x.sin().transpose(0, 1)


def write_to_a_contiguous_copy(m, x):
    y = permuted_gate(x)
    return y.contiguous().mul_(3) + y


def contiguous_copy_under_no_grad(m, x):
    y = permuted_gate(x)
    with torch.no_grad():
        copy = y.contiguous()
    return copy + y


def write_through_a_reshape(m, x):
    y = permuted_gate(x) + 1
    y.transpose(0, 1).reshape(6, 8).mul_(3)
    return y


def positional_alpha(m, x):
    return torch.add(x, 2, m.mean).tanh()


def write_to_a_heads_bias(m, x):
    bias = m.mean.clone()
    logits = F.linear(x, m.second, bias)
    bias.mul_(9)
    return F.cross_entropy(logits.view(6, 8), LABELS)


def integer_logits(m, x):
    return F.cross_entropy(F.linear(x, m.second).to(torch.int32).float().view(6, 8), LABELS) + x


def write_to_a_cast(m, x):
    return x.float().mul_(3) + x


def cast_under_no_grad(m, x):
    with torch.no_grad():
        wide = x.float()
    return wide * x


def result_written_under_no_grad(m, x):
    with torch.no_grad():
        x.mul_(2)
    return x, F.linear(x, m.second)


def result_written_when_detached(m, x):
    x.detach().mul_(2)
    return x, F.linear(x, m.second)


def result_written_through_its_base(m, x):
    part = x[..., :4]
    early = part + 1
    x.mul_(2)
    return part, early


def writes_after_a_graph_break(m, x):
    y = F.linear(x, m.second)
    part, slot, early = y[..., :4], m.mean[:4], y * 2
    torch._dynamo.graph_break()
    part.mul_(3)
    slot.add_(1)
    return y + early


QUICK = [
    *((each, torch.float32) for each in (sibling_in_inference_mode, write_to_data)),
    *((each, torch.bfloat16) for each in (write_to_a_cast, cast_under_no_grad, running_statistics)),
    (assigned_data, torch.bfloat16),
]
CASES = (
    *(sibling_in_inference_mode, view_in_inference_mode, write_in_inference_mode, write_to_data),
    *(assigned_data, detached_in_place, reshaped_in_place, running_statistics),
    *(contiguous_copy_under_no_grad, write_through_a_reshape, positional_alpha, integer_logits),
    *(write_to_a_contiguous_copy, write_to_a_heads_bias),
    *(write_to_a_cast, cast_under_no_grad, result_written_under_no_grad),
    *(result_written_when_detached, result_written_through_its_base, writes_after_a_graph_break),
)


def backend(module, inputs):
    program = program_from_dynamo(module, inputs, {})
    return compile_program(program, Plan(), target=CPU).function(Variant())


def outcome(function, dtype, compiled):
    """The results, the input's gradient and the buffer."""
    network, x = Network(function).to(dtype), tensor(2, 3, 8, dtype=dtype)
    results = (torch.compile(network, backend=backend) if compiled else network)(x)
    results = results if isinstance(results, tuple) else (results,)
    sum(each.float().square().sum() for each in results).backward()
    return [each.detach().float() for each in (*results, x.grad, network.mean)]


@pytest.mark.filterwarnings("ignore:This overload of add")
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        pytest.param(each, dtype, marks=() if (each, dtype) in QUICK else pytest.mark.slow)
        for each in CASES
        for dtype in (torch.float32, torch.bfloat16)
    ],
)
def test_results_gradients_and_buffers_stay(function, dtype):
    torch.compiler.reset()
    found, expected = (outcome(function, dtype, compiled) for compiled in (True, False))
    tolerance = 1e-5 if dtype == torch.float32 else 3e-2
    assert max(map(relative_error, found, expected)) < tolerance
