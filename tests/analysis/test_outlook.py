"""What a report leads with, and the advice of a lower rank."""

import json
import math
import re

import pytest

import lorapass
from lorapass import Hardware, Plan
from lorapass.analysis.outlook import format_duration
from lorapass.costs.free_memory import format_size
from lorapass.errors import PlanError
from tests.analysis.test_find_plan import SHAPE, peak_of, tower


def test_fit_speed_and_epoch_come_first():
    def report(**options):
        return lorapass.inspect(tower(), batch_shape=(8, 64), hardware=Hardware("t4"), **options)

    unknown, known = report(), report(data_shape=(17, 64), memory="1MiB")
    fit, speed, epoch, basis = str(unknown).splitlines()[:4]
    assert re.fullmatch(r"fits:  yes, .* of 14.50 GiB", fit)
    assert f" {8 * 64 / unknown.estimate.step_seconds:,.0f} tokens/s" in speed
    assert "for every 1,000 such rows" in epoch and "unmeasured" in basis
    assert "float16 matmuls" in unknown.kernel and "bfloat16" not in unknown.kernel
    assert str(known).startswith("fits:  no, ") and "17 rows, in 3 steps" in str(known)
    found = json.loads(json.dumps(known.to_dict()))
    assert found["epoch_seconds"] == pytest.approx(3 * found["step_seconds"])
    assert (found["fits"], found["unmeasured_gpu"]) == (False, True)


@pytest.mark.slow
def test_on_this_machine_a_run_fits_by_what_is_free(monkeypatch):
    def verdict(memory):
        monkeypatch.setattr("lorapass.analysis.outlook.free_memory", lambda ranks: memory)
        report = lorapass.inspect(tower(), batch_shape=SHAPE)
        assert "unmeasured" not in str(report) and report.to_dict()["memory_bytes"] is None
        line, found = str(report).splitlines()[0], report.to_dict()
        assert f"needs {format_size(found['ranks'][0]['peak_bytes'])}" in line
        assert found["tokens_per_s"] * found["step_seconds"] == pytest.approx(math.prod(SHAPE))
        assert found["must_recompute"] == ("by recomputing" in line)
        return line

    whole = peak_of(Plan(recompute="none"))
    assert re.fullmatch("fits:  yes, .* free here", verdict(whole))
    assert re.match(r"fits:  yes, by recomputing \d+ blocks?, ", verdict(whole - 1))
    assert re.match("fits:  no, .* even with recomputation", verdict(2**20))


def test_newer_gpus_are_quicker_and_a_t4_has_no_bf16():
    rates = [Hardware(name).device(Plan()).linear_flops for name in ("T4", "RTX 5090", "b200")]
    assert rates == sorted(set(rates))
    with pytest.raises(PlanError, match="'t4' has no bf16"):
        lorapass.find_plan(tower(), Plan(precision="bf16"), ranks=1, hardware=Hardware("t4"))


@pytest.mark.slow
def test_a_lower_rank_is_suggested_if_it_is_enough():
    search = {"ranks": 1, "batch_shape": (1, 16), "hardware": Hardware("t4")}
    memory = lorapass.find_plan(tower(), Plan(rank=100), **search).fitting[0].peak_bytes
    with pytest.raises(PlanError, match=r"--rank 64\b"):
        lorapass.find_plan(tower(), Plan(rank=500), memory=memory, **search)
    assert "unmeasured" in str(lorapass.find_plan(tower(), Plan(rank=64), memory=memory, **search))
    advice = lorapass.settings_that_fit(tower(), Plan(rank=500), (1, 16), memory, Hardware("t4"))
    assert [each.get("rank") for each in advice] == [64]
    with pytest.raises(PlanError, match=r"\)\. Use more memory"):
        lorapass.find_plan(tower(), Plan(rank=500), memory="1MiB", **search)


def test_a_duration_has_a_unit_that_people_use():
    found = map(format_duration, (0.26, 119, 150, 3 * 3600, 30 * 86400, math.pi * 86400))
    assert list(found) == ["0.3 s", "119 s", "2.5 min", "3.0 h", "30 days", "3.1 days"]
