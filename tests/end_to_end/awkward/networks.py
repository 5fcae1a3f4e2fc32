"""Networks that treat their linears in ways that a compiler may not expect."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.support.models import randomized

CLASSES, WIDTH, HIDDEN = 37, 24, 40
CASES = {}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Network(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.first, self.second = Block(), Block()
        self.lm_head = nn.Linear(WIDTH, CLASSES)
        self.body = body

    def forward(self, ids, labels):
        logits = self.lm_head(self.body(self, self.embedding(ids)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def in_order(self, x):
    return self.second(self.first(x))


def build(name):
    body, prepare = CASES[name]
    torch.manual_seed(0)
    network = randomized(Network(body))
    prepare(network)
    return network


def case(prepare=lambda network: None):
    """Registers a body, with what it needs added to the network."""

    def register(body):
        CASES[body.__name__] = body, prepare
        return body

    return register


def changed(prepare):
    """Registers a change to a network that runs `in_order`."""
    CASES[prepare.__name__] = in_order, prepare


# Reading a weight.


@case()
def reads_rows_and_norms(self, x):
    weight = self.first.up.weight
    x = self.first(x) * weight.norm(dim=0) + weight[3]
    return self.second(x) + self.second.down.weight[:, 5]


@case()
def reads_data(self, x):
    x = in_order(self, x)
    frozen = F.linear(x, self.second.up.weight.data) * (x @ self.second.gate.weight.detach().T)
    return x + self.second.down(frozen)


@case()
def reads_slices(self, x):
    halves = self.first.up.weight.chunk(2)
    joined = torch.cat([self.first.gate.weight[:20], halves[1]])
    return self.second(self.first(x) + self.first.down(F.linear(x, joined)))


@case()
def reads_transposed(self, x):
    hidden = self.second.up(self.first(x)).tanh()
    return self.second(F.linear(hidden, self.second.up.weight.t()))


@case()
def reads_without_gradient(self, x):
    with torch.no_grad():
        weight = self.first.up.weight * 1
        alias = self.first.gate.weight
    hidden = F.linear(x, weight) * F.linear(x, alias) + alias.sum(1)
    return self.second(self.first(x) + self.first.down(hidden))


@case()
def changes_a_copy(self, x):
    weight = self.first.up.weight.clone()
    weight[0] = 0
    return self.second(self.first(x) + self.first.down(F.linear(x, weight.mul_(2))))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return -grad @ weight, 2 * grad.flatten(0, 1).T @ x.flatten(0, 1)


@case()
def has_its_own_backward(self, x):
    x = self.first(x)
    return self.second(x + self.second.down(_Product.apply(x, self.second.up.weight)))


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x if x.ndim == 1 else x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@case()
def reverses_a_weights_gradient(self, x):
    x, weight = self.first(x), self.second.up.weight
    hidden = F.linear(x, _Reversed.apply(weight)) * self.second.gate(x)
    return x + self.second.down(hidden) + _Reversed.apply(weight[0])


def _add_attention(network):
    network.attention = randomized(nn.MultiheadAttention(WIDTH, 4, batch_first=True))


@case(_add_attention)
def multihead_attention(self, x):
    x = self.first(x)
    return self.second(x + self.attention(x, x, x, need_weights=False)[0])


@changed
def transformer_layer(network):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, HIDDEN, dropout=0.0, batch_first=True)
    network.second = randomized(layer)


def _alias(network):
    network.decoder = network.second.up.weight


@case(_alias)
def holds_a_weight_twice(self, x):
    x = in_order(self, x)
    return x + self.second.gate(x) @ self.decoder * 0.1 + self.decoder[0]


def _keep_in_list(network):
    network.kept = [network.first.up.weight]


@case(_keep_in_list)
def keeps_a_weight_in_a_list(self, x):
    return self.second(self.first(x) + self.first.down(F.linear(x, self.kept[0])))


# Writing to a weight.


@case()
def clamps_data(self, x):
    self.first.up.weight.data.clamp_(-0.1, 0.1)
    return in_order(self, x)


@case()
def scales_in_place(self, x):
    with torch.no_grad():
        self.first.up.weight.mul_(0.5)
    return in_order(self, x)


@case()
def zeroes_a_view(self, x):
    self.first.up.weight.data[:5].zero_()
    return in_order(self, x)


@case()
def assigns_data(self, x):
    self.first.up.weight.data = self.first.up.weight.data.sign() * 0.1
    return in_order(self, x)


@case()
def assigns_a_weight(self, x):
    self.first.up.weight = self.first.gate.weight
    return in_order(self, x)


# Sharing and loops.


@changed
def shares_a_block(network):
    network.second = network.first


@changed
def shares_a_linear(network):
    network.second.up = network.first.gate


@changed
def shares_a_weight(network):
    network.second.down.weight = network.first.down.weight


@changed
def is_its_own_sibling(network):
    network.first.up = network.first.gate


def _add_square(network):
    network.square = randomized(nn.Linear(WIDTH, WIDTH))


@case(_add_square)
def feeds_itself(self, x):
    return self.second(self.square(self.square(self.first(x)).tanh()))


@case()
def loops_over_depth(self, x):
    for block in (self.first, self.first, self.second, self.second):
        x = block(x).tanh()
    return x


@case()
def loops_over_tokens(self, x):
    state, states = torch.zeros_like(x[:, 0]), []
    for token in x.unbind(1):
        state = self.first(state + token).tanh()
        states.append(state)
    return self.second(torch.stack(states, 1))


# Graph breaks.


@case()
def breaks_inside_a_region(self, x):
    x = self.first(x)
    hidden = F.silu(self.second.gate(x))
    torch._dynamo.graph_break()
    return x + self.second.down(hidden * self.second.up(x))


@case()
def carries_a_weight_over_a_break(self, x):
    weight = self.first.up.weight
    torch._dynamo.graph_break()
    return self.second(self.first(x) + self.first.down(F.linear(x, weight)))


@case()
def picks_tokens_by_value(self, x):
    x = self.first(x)
    chosen = x[..., 0] > 0
    return x.index_put((chosen,), self.second(x[chosen]))


@case()
def checkpoints_reentrantly(self, x):
    return checkpoint(self.second, self.first(x), use_reentrant=True)


@case()
def differentiates_twice(self, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(self.first(x).sum(), x, create_graph=True)
    return self.second(self.first(x) + slope)


@case()
def differentiates_once(self, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(self.first(x).square().sum(), x)
    return in_order(self, x + 0.1 * slope)


# Hooks.


@changed
def forward_hooks(network):
    network.first.up.register_forward_pre_hook(lambda module, inputs: inputs[0].roll(1, -1))
    network.second.gate.register_forward_hook(lambda module, inputs, y: y.flip(-1))


@changed
def hook_that_reads_a_weight(network):
    network.first.up.register_forward_hook(lambda module, inputs, y: y * module.weight.sum(1))


@changed
def backward_hooks(network):
    network.second.up.register_full_backward_hook(lambda module, dx, dy: (dx[0].flip(-1),))
    network.second.down.register_full_backward_pre_hook(lambda module, dy: (dy[0].sign(),))


@case()
def tensor_hook(self, x):
    x = self.first(x)
    hidden = self.second.up(x)
    if hidden.requires_grad:
        hidden.register_hook(lambda grad: grad.flip(-1) * 3)
    return x + self.second.down(hidden * self.second.gate(x))


# Weights that are computed, and layers with a forward of their own.


@changed
def weight_norm(network):
    parametrizations.weight_norm(network.first.up)


@changed
def spectral_norm(network):
    parametrizations.spectral_norm(network.second.down)


@changed
def pruned(network):
    with torch.no_grad():
        prune.l1_unstructured(network.first.up, "weight", 0.5)


@changed
def batch_norm(network):
    norm = randomized(nn.BatchNorm1d(HIDDEN))
    network.second.up = nn.Sequential(network.second.up, norm)
    norm.register_forward_pre_hook(lambda module, inputs: inputs[0].mT)
    norm.register_forward_hook(lambda module, inputs, y: y.mT)


@case(lambda network: network.register_buffer("calls", torch.ones(())))
def counts_its_calls(self, x):
    x = self.first(x)
    hidden = self.second.up(x) * self.calls.clone()
    self.calls += 1
    return x + self.second.down(hidden * self.second.gate(x))


@changed
def computed_bias(network):
    nn.utils.parametrize.register_parametrization(network.first.up, "bias", nn.Tanh())


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril() * 2, self.bias)


@changed
def masked_subclass(network):
    network.first.up = randomized(Masked(WIDTH, HIDDEN))
