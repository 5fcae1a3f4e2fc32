"""Each way in which a hand-written module may use a stack of experts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lorapass
from lorapass.runtime.ops.linear.lora_experts import LoraExperts, Routing
from lorapass.runtime.ops.linear.site import Operands, Site
from lorapass.runtime.quant.dense import Dense
from lorapass.runtime.random.dropout_keys import dropout_step
from tests.support.models import randomized
from tests.support.reference import assert_same_step, relative_error, stacks_of, transformed_pair

EXPERTS, IN, OUT, ROWS = 3, 24, 40, 12
# The second expert is idle.
ENDS, PICKS = torch.tensor([5, 5, 12], dtype=torch.int32), torch.tensor([2, 0, -1] * 4)
SOURCES = torch.tensor([3, 3, -1, 0, 7, 2] * 2)


def by_expert(x):
    return x.view(EXPERTS, -1, IN)


# Each takes rows and a stack of `[experts, out, in]`.
SPELLINGS = {
    "grouped": lambda x, w: F.grouped_mm(x, w.mT, offs=ENDS),
    "gathered": lambda x, w: torch._grouped_mm(x[SOURCES], w.transpose(1, 2), ENDS),
    "bmm": lambda x, w: torch.bmm(by_expert(x), w.mT),
    "copied": lambda x, w: by_expert(x) @ w.mT.contiguous().to(x.dtype, copy=True),
    "broadcast": lambda x, w: x @ w.mT,
    "einsum": lambda x, w: torch.einsum("eti,eoi->eto", by_expert(x), w),
    "picked": lambda x, w: x[:, None] @ w[PICKS].mT,
    "picked on the left": lambda x, w: w[PICKS].bmm(x[..., None]).mT,
    "indexed": lambda x, w: F.linear(x, w[2], x[0, :1].expand(OUT)) + x @ w[0].T,
    "iterated": lambda x, w: sum(F.linear(x * n, each) for n, each in enumerate(w.unbind())),
    "read whole": lambda x, w: F.linear(x, w[1]) + w.square().mean((0, 2)),
}


class Sparse(nn.Module):
    def __init__(self, spelling, transposed):
        super().__init__()
        self.spelling, self.transposed = spelling, transposed
        self.first, self.experts = nn.Linear(8, IN), nn.Module()
        shape = (EXPERTS, IN, OUT) if transposed else (EXPERTS, OUT, IN)
        self.experts.stack = nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        stack = self.experts.stack.mT if self.transposed else self.experts.stack
        y = SPELLINGS[self.spelling](self.first(x), stack)
        return (y.flatten() * torch.arange(y.numel()).cos()).square().mean()


def check(spelling, transposed, notices):
    torch.manual_seed(0)
    batch, plain = {"x": torch.randn(ROWS, 8)}, randomized(Sparse(spelling, transposed))
    model, reference = transformed_pair(plain, example=batch)
    assert stacks_of(model) == {"experts.stack": transposed}
    assert_same_step(model, reference, batch)
    assert any("decoded whole" in text for text in notices()) == (spelling == "read whole")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_traced(spelling, transposed, notices):
    check(spelling, transposed, notices)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_untraced(spelling, transposed, notices):
    with torch.compiler.set_stance("force_eager"):
        check(spelling, transposed, notices)


def random_operands(rank=2):
    shapes = (EXPERTS, OUT, IN), (EXPERTS, rank, IN), (EXPERTS, OUT, rank), (ROWS, IN)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def op_for(**settings):
    site = Site(Dense(OUT, IN), scale=0.5, experts=EXPERTS, **settings)
    return LoraExperts(site, torch.float32)


@pytest.mark.parametrize("seed", range(12))
def test_any_groups_match_autograd(seed):
    """With idle experts, rows that no expert takes, and a weight that is trained."""
    torch.manual_seed(seed)
    tensors = weight, a, b, x = random_operands()
    ends = torch.randint(ROWS + 1 if seed else 1, (EXPERTS,)).sort().values
    sources = torch.randint(-ROWS, ROWS, (ROWS,)) if seed % 2 else None
    routing = Routing(ends, sources)
    if seed % 4 > 1:
        tensors.append(torch.rand(ROWS // 3, 3, 1, requires_grad=True))
        routing = routing._replace(slots=torch.randperm(ROWS), weights=tensors[-1])
    (y,) = op_for()(x, [Operands(weight, None, a, b)], [torch.float32], routing)

    chosen = F.one_hot(torch.bucketize(torch.arange(ROWS), ends, right=True), EXPERTS + 1)
    rows, merged = x if sources is None else x[sources], weight + 0.5 * b @ a
    expected = torch.einsum("te,ti,eoi->to", chosen[:, :-1].float(), rows, merged)
    if routing.weights is not None:
        expected = (expected[routing.slots.argsort()].view(-1, 3, OUT) * routing.weights).sum(1)
    grad = torch.randn_like(expected)
    actual, wanted = ([each, *torch.autograd.grad(each, tensors, grad)] for each in (y, expected))
    assert max(map(relative_error, *([t.detach() for t in ts] for ts in (actual, wanted)))) < 1e-5


def test_dropout_has_one_mask_for_each_expert_in_both_passes():
    torch.manual_seed(0)
    weight, *_, x = random_operands()
    a, b = torch.eye(IN).repeat(EXPERTS, 1, 1), 2 * torch.eye(OUT, IN).repeat(EXPERTS, 1, 1)
    operands = Operands(torch.zeros_like(weight), None, a, b, torch.tensor(7))
    with dropout_step(0, 1):
        (y,) = op_for(dropout=0.5)(by_expert(x), [operands], [torch.float32], Routing())
    masks = (y[..., :IN] / by_expert(x)).detach().round()
    assert set(masks.unique().tolist()) == {0, 2} and len(masks.unique(dim=0)) == EXPERTS
    torch.testing.assert_close(by_expert(torch.autograd.grad(y.sum(), x)[0]), masks)


def test_offsets_that_fall_are_refused():
    weight, a, b, x = random_operands()
    with pytest.raises(lorapass.LorapassError, match="offsets must rise"):
        op_for()(x, [Operands(weight, None, a, b)], [x.dtype], Routing(torch.tensor([5, 4, 12])))
