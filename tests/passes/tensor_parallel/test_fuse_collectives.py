import pytest

from lorapass.passes.tensor_parallel.fuse_collectives import FuseCollectives
from lorapass.runtime.ops.sharded.linear import NEVER, ShardedLinears
from tests.passes.tensor_parallel.blocks import SHARDING, mlp, rewrite_sharded


def thresholds(mode):
    """From how many tokens each linear is fused with its collective, over each transport."""
    ops = (
        node.target for node in rewrite_sharded(mlp, *SHARDING, FuseCollectives(mode)).program.nodes
    )
    return {tokens for op in ops if isinstance(op, ShardedLinears) for tokens in op.fused_from}


@pytest.mark.parametrize(("mode", "tokens"), [("on", 0), ("off", NEVER), ("unfused", NEVER)])
def test_a_mode_holds_for_every_batch(mode, tokens):
    assert thresholds(mode) == {tokens}


def test_auto_fuses_from_some_size_of_batch():
    found = thresholds("auto")
    assert min(found) > 1 and max(found) < NEVER
