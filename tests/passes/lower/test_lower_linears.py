import pytest

from tests.passes.programs import LOWERING, BoundLinear, rewrite, tensor


@pytest.mark.parametrize("quant", ["nf4", "int8", "none"])
def test_a_weight_joins_its_matmul(quant):
    change = rewrite(BoundLinear(64, 8, quant), [tensor(3, 64)], *LOWERING)
    assert change.before == ["site_weight", "lifted_linear"]
    assert change.after == ["lora_linears", "getitem"]


def test_a_weight_that_is_read_otherwise_becomes_lazy_and_is_reported():
    linear = BoundLinear(64, 8)
    change = rewrite(lambda x: x * linear.weight(x).sum(0), [tensor(3, 64)], *LOWERING)
    assert change.after == ["lazy_weight", "sum", "mul"]
    assert "decoded whole" in change.reasons


@pytest.mark.parametrize(
    ("role", "collective"), [("column", "gather_features"), ("row", "take_shard")]
)
def test_a_sharded_linear_takes_and_gives_whole_values(role, collective):
    change = rewrite(BoundLinear(128, 8, role=role), [tensor(3, 128)], *LOWERING, runs=False)
    assert {"copy_to_region", collective} <= set(change.after)
