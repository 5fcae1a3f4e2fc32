from lorapass.passes.recompute import Recompute
from tests.passes.programs import LOWERING, BoundLinear, rewrite, tensor

BLOCKS = [(BoundLinear(64, 128), BoundLinear(128, 64)) for _ in range(2)]


def network(x):
    for up, down in BLOCKS:
        x = x + down((up(x) / 8).tanh())
    return x


def recomputed(function, everything):
    return rewrite(function, [tensor(3, 64)], *LOWERING, Recompute(everything), tolerance=1e-4)


def test_each_block_becomes_one_region():
    after = recomputed(network, everything=True).after
    assert after.count("recomputed") == 2 and "lora_linears" not in after


def test_nothing_is_recomputed_unless_asked():
    assert recomputed(network, everything=False).is_nothing


def test_a_lone_linear_has_nothing_to_drop():
    assert recomputed(BLOCKS[0][0], everything=True).is_nothing
