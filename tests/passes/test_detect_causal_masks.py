"""torch's attention gives the same, and loses its mask only if that is the lower triangle."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from lorapass.passes.lower.detect_causal_masks import DetectCausalMasks
from lorapass.passes.manager import run_passes
from tests.passes.test_token_dims import marked


def attend(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)


@pytest.mark.parametrize(("window", "is_causal"), [(7, True), (3, False)])
def test_only_a_triangle_becomes_is_causal(window, is_causal, monkeypatch):
    mask = torch.ones(7, 7, dtype=torch.bool).tril().triu(1 - window)
    inputs = *(torch.randn(2, heads, 7, 8) for heads in (4, 2, 2)), mask
    program, expected = marked(attend, *inputs), attend(*inputs)
    run_passes(program, [DetectCausalMasks()])
    masks, torchs = [], F.scaled_dot_product_attention

    def recording(*arguments, **options):
        masks.append(arguments[3])
        return torchs(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    torch.testing.assert_close(fx.GraphModule(program.module, program.graph)(*inputs), expected)
    assert [each is None for each in masks] == [is_causal]
