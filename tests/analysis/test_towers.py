"""Estimates count a vision tower's weights as `load` holds them, and say what they leave out."""

import pytest

import lorapass
from lorapass import Plan
from lorapass.errors import PlanError
from tests.support.vision import save_vision_checkpoint

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "images", "omission"),
    [
        pytest.param("qwen3_5", True, "of model.visual, but not their activations", marks=slow),
        pytest.param("qwen3_5", None, "also load a vision tower", marks=slow),
        pytest.param("idefics3", False, None, marks=slow),
        ("idefics3", None, "of model.vision_model and model.connector, but not"),
    ],
)
def test_the_weights_are_those_of_a_loaded_model(tmp_path, family, images, omission):
    folder, plan = save_vision_checkpoint(tmp_path, family), Plan(rank=4)
    report = lorapass.inspect(folder, plan, images=images)
    model, rank = lorapass.load(folder, plan, images=images), report.estimate.fullest
    held = [*model.parameters(), *model.buffers()]
    assert rank.weight_bytes == sum(each.nbytes for each in held if not each.requires_grad)
    assert rank.adapter_bytes == sum(each.nbytes for each in held if each.requires_grad)
    told = report.to_dict()["omissions"]
    assert [omission in each for each in told] == [True] * bool(omission)
    assert str(report).splitlines()[4 : 4 + len(told)] == told


@slow
def test_a_plan_for_images_has_no_pipeline(tmp_path, notices):
    folder = save_vision_checkpoint(tmp_path, "llava")
    search = {"ranks": 2, "memory": "8GiB", "fixed": ["tp"], "images": True}
    assert {each.plan.pp for each in lorapass.find_plan(folder, **search).fitting} == {1}
    assert any("may not fit" in each and "vision_tower" in each for each in notices())
    with pytest.raises(PlanError, match="pp=2 cannot divide a model that reads images"):
        lorapass.inspect(folder, Plan(pp=2), images=True)
