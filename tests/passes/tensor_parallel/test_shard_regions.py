import torch

from lorapass.passes.ir.values import type_of
from tests.passes.tensor_parallel.blocks import DOWN, SHARDING, UP, mlp, rewrite_sharded


def test_values_stay_local_from_a_column_to_its_row():
    change = rewrite_sharded(mlp, *SHARDING)
    exchanges = {"gather_features", "take_shard"}
    assert exchanges <= set(change.before) and not exchanges & set(change.after)
    assert type_of(change.nodes("tanh")[0]).shape == (2, 3, 64)


def test_an_op_that_mixes_features_gets_them_all_and_is_reported():
    change = rewrite_sharded(lambda x: mlp(x, lambda y: y.softmax(-1)), *SHARDING)
    assert change.is_nothing and "gathered whole" in change.reasons


def test_a_whole_value_enters_again_after_no_grad():
    def gated(x):
        gate, y = x.sum(-1, keepdim=True), UP(x)
        with torch.no_grad():
            frozen = y * gate
        return DOWN(y * gate + frozen)

    change = rewrite_sharded(gated, *SHARDING)
    entered = change.nodes("mul")[-1].args[1]
    assert entered > change.nodes("_set_grad_enabled")[-1]
