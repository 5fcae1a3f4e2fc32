import dataclasses
import tomllib

import pytest

from lorapass import Plan
from lorapass.config.plan_file import plan_to_toml, read_plan
from lorapass.errors import PlanError


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rank": 0}, "rank=0"),
        ({"rank": True}, "whole number"),
        ({"alpha": float("nan")}, "alpha=nan"),
        ({"dropout": 1}, "below 1"),
        ({"seed": -1}, "seed=-1"),
        ({"quant": "nf5"}, "Did you mean 'nf4'"),
        ({"block_size": 48}, "one of 32, 64"),
        ({"double_quant": "no"}, "true or false"),
        ({"targets": []}, "at least one name"),
        ({"targets": "("}, "no valid regex"),
        ({"rnak": 8}, "Did you mean 'rank'"),
        ({"tp": 0}, "tp=0"),
        ({"rank_pattern": {"q_proj": 1.5}}, "valid ranks"),
        ({"alpha_pattern": {"(": 2}}, "no valid regex"),
        ({"precision": "fp8"}, "one of auto, fp32, bf16, fp16"),
    ],
)
def test_a_bad_setting_is_refused(settings, cause):
    with pytest.raises(PlanError, match=cause):
        Plan(**settings)


def test_a_plan_is_frozen_with_its_targets():
    names = ["q_proj"]
    plan = Plan(targets=names)
    names.append("v_proj")
    assert plan.targets == ("q_proj",)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.rank = 2


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"], r".*\.(q|v)_proj"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_survives_its_file(tmp_path, targets, encoding):
    plan = Plan(rank=3, alpha=1.5, targets=targets, double_quant=False, seed=2**63 - 1)
    (tmp_path / "plan.toml").write_text(plan_to_toml(plan), encoding, newline="\r\n")
    assert read_plan(tmp_path / "plan.toml") == plan
    assert tomllib.loads(plan_to_toml(plan))["format_version"] == 1


def test_overrides_win_and_are_blamed_for_their_own_faults(tmp_path):
    path = tmp_path / "plan.toml"
    path.write_text('rank = 0\nquant = "fp4"')
    assert read_plan(path, {"rank": 4}) == Plan(rank=4, quant="fp4")
    with pytest.raises(PlanError, match=r"^--block-size: "):
        read_plan(path, {"rank": 4, "block_size": 3})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"rank = ", "not valid TOML"),
        (b"quant = '\xff'", "not valid TOML"),
        (b"double-quant = false", "Did you mean 'double_quant'"),
        (b"rank = 0", "rank=0"),
        (b"quant = {a = 1}", "must be one of"),
        (b"format_version = 2\nnew_key = 1", "newer lorapass"),
        (b"format_version = '1'", "format_version='1'"),
        (b"targets = " + b"[" * 5000 + b"]" * 5000, "nested too deeply"),
        (b"rank" + b".a" * 2000 + b" = 1", "nested too deeply"),
        (b"#" * 32_001, "at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "plan.toml").write_bytes(content)
    with pytest.raises(PlanError, match=rf"plan\.toml.*{cause}"):
        read_plan(tmp_path / "plan.toml")
