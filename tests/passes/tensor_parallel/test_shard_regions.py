from lorapass.passes.ir.values import type_of
from tests.passes.tensor_parallel.blocks import SHARDING, mlp, rewrite_sharded


def test_values_stay_local_from_a_column_to_its_row():
    change = rewrite_sharded(mlp, *SHARDING)
    exchanges = {"gather_features", "take_shard"}
    assert exchanges <= set(change.before) and not exchanges & set(change.after)
    assert type_of(change.nodes("tanh")[0]).shape == (2, 3, 64)


def test_an_op_that_mixes_features_gets_them_all_and_is_reported():
    change = rewrite_sharded(lambda x: mlp(x, lambda y: y.softmax(-1)), *SHARDING)
    assert change.is_nothing and "gathered whole" in change.reasons
