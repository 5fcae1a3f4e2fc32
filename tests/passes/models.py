"""Small decoders, spelt as transformers spells them, whose graphs no release of it can change."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import VOCABULARY, randomized
from tests.support.networks import next_token_loss

WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH, HIDDEN = 64, 4, 2, 16, 128
EXPERTS, EXPERTS_PER_TOKEN = 4, 2


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


def rotated(x, cos, sin):
    half = HEAD_WIDTH // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def repeated(x):
    rows, heads, tokens, width = x.shape
    spaced = x[:, :, None, :, :].expand(rows, heads, HEADS // KEY_HEADS, tokens, width)
    return spaced.reshape(rows, HEADS, tokens, width)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, HEADS * HEAD_WIDTH)
        self.k = nn.Linear(WIDTH, KEY_HEADS * HEAD_WIDTH, bias=False)
        self.v = nn.Linear(WIDTH, KEY_HEADS * HEAD_WIDTH, bias=False)
        self.o = nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)

    def forward(self, x, mask, cos, sin):
        rows, tokens, _ = x.shape
        q, k, v = (
            linear(x).view(rows, tokens, -1, HEAD_WIDTH).transpose(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(
            rotated(q, cos, sin), repeated(rotated(k, cos, sin)), repeated(v), attn_mask=mask
        )
        return self.o(mixed.transpose(1, 2).reshape(rows, tokens, -1))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """A mixture of experts that sorts its tokens, and multiplies them by stacked weights."""

    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.zeros(EXPERTS, WIDTH))
        self.gate_up = nn.Parameter(torch.zeros(EXPERTS, 2 * HIDDEN, WIDTH))
        self.down = nn.Parameter(torch.zeros(EXPERTS, WIDTH, HIDDEN))

    def forward(self, x):
        flat = x.view(-1, WIDTH)
        weights, picks = F.linear(flat, self.router).softmax(-1).topk(EXPERTS_PER_TOKEN)
        experts, order = picks.flatten().sort()
        ends = (experts <= torch.arange(EXPERTS)[:, None]).sum(1).to(torch.int32)
        routed = flat[order // EXPERTS_PER_TOKEN]
        gate, up = F.grouped_mm(routed, self.gate_up.mT, offs=ends).chunk(2, dim=-1)
        y = F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends)
        weights = weights[..., None]
        by_token = torch.empty_like(y).index_copy_(0, order, y).view(-1, EXPERTS_PER_TOKEN, WIDTH)
        return (by_token * weights).sum(1).view(x.shape)


class Layer(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm_1, self.attention, self.norm_2, self.mlp = RmsNorm(), Attention(), RmsNorm(), mlp

    def forward(self, x, *context):
        x = x + self.attention(self.norm_1(x), *context)
        return x + self.mlp(self.norm_2(x))


class Decoder(nn.Module):
    """A causal language model that takes a padding mask and labels."""

    def __init__(self, mlp=Mlp, layers=1, checkpoints=False):
        super().__init__()
        self.checkpoints = checkpoints
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(mlp()) for _ in range(layers))
        self.norm, self.lm_head = RmsNorm(), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.register_buffer("speeds", 0.5 ** torch.arange(HEAD_WIDTH // 2).repeat(2))
        randomized(self)

    def forward(self, input_ids, attention_mask, labels):
        x = self.embedding(input_ids)
        positions = torch.arange(input_ids.shape[1])
        mask = (positions[:, None] >= positions) & attention_mask.bool()[:, None, None]
        angles = positions[None, None, :, None] * self.speeds
        context = mask, angles.cos(), angles.sin()
        for layer in self.layers:
            if self.checkpoints:
                x = checkpoint(layer, x, *context, use_reentrant=False)
            else:
                x = layer(x, *context)
        logits = self.lm_head(self.norm(x))
        return {"loss": next_token_loss(logits, labels), "logits": logits}
