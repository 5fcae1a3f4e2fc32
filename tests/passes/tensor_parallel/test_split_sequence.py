import pytest

from lorapass.passes.tensor_parallel.split_sequence import SplitSequence
from tests.passes.tensor_parallel.blocks import DOWN, SHARDING, UP, mlp, rewrite_sharded


@pytest.mark.parametrize(
    ("dim", "tail"), [(-1, ["softmax", "gather_tokens"]), (1, ["gather_tokens", "softmax"])]
)
def test_tokens_stay_split_until_an_op_mixes_them(dim, tail):
    change = rewrite_sharded(lambda x: mlp(x).softmax(dim), *SHARDING, SplitSequence())
    assert change.before[-2:] == ["add", "softmax"]
    assert change.after[-4:] == ["split_tokens", "add", *tail]


def test_a_result_that_is_written_to_stays_whole_and_is_reported():
    def written(x):
        return DOWN(UP(x)).add_(x)

    change = rewrite_sharded(written, *SHARDING, SplitSequence())
    assert change.is_nothing and "changed in place" in change.reasons
