from lorapass.passes.tensor_parallel.bucket_gradients import BucketGradients
from tests.passes.programs import BoundLinear
from tests.passes.tensor_parallel.blocks import mlp, rewrite_sharded


def test_all_adapters_share_one_sum_and_an_activation_keeps_its_own():
    change = rewrite_sharded(mlp, BucketGradients())
    assert change.before.count("copy_to_region") == 3
    assert [len(node.args) for node in change.nodes("copy_to_region")] == [4, 1]


def test_a_graph_without_shards_is_left():
    assert rewrite_sharded(BoundLinear(64, 8), BucketGradients()).is_nothing
