"""A language model that is quick to trace, and returns what transformers' models do."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.models import VOCABULARY, randomized

WIDTH = 32


def next_token_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten(), **options)


class SmallLm(nn.Module):
    """`hidden` is a value that it goes on from, and `last` the head's input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * 16), nn.Linear(16, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)
        randomized(self)

    def forward(self, input_ids, attention_mask, labels):
        x = self.embedding(input_ids)
        places = torch.arange(input_ids.shape[1])
        mask = (places[:, None] >= places) & attention_mask.bool()[:, None, None]
        heads = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=mask)
        hidden = x + self.out(mixed.transpose(1, 2).flatten(2))
        last = hidden + self.down(F.silu(self.up(hidden)))
        logits = self.lm_head(last)
        loss = next_token_loss(logits, labels)
        return {"loss": loss, "logits": logits, "hidden": hidden, "last": last}


class Squared(torch.autograd.Function):
    """A loss as a fused kernel would have it."""

    @staticmethod
    def forward(ctx, x, weights):
        ctx.save_for_backward(x, weights)
        return (x.float().square() * weights).mean()

    @staticmethod
    def backward(ctx, grad):
        x, weights = ctx.saved_tensors
        return grad * 2 * x * weights / x.numel(), None
