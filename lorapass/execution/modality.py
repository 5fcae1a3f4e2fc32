"""What rows with images, or without any, mean for a pretrained model and its plan."""

from typing import Any

import torch

from lorapass.capture.towers import tower_paths
from lorapass.config.plan import Plan
from lorapass.decide.unreached_towers import plan_for_text
from lorapass.execution.plain_model import analysis_copy
from lorapass.pretrained.skeleton import set_parameter_dtypes


def fit_to_modality(skeleton: Any, plan: Plan, images: bool | None) -> Plan:
    """The plan for `images`, which is as for `load`. The skeleton's dtypes may change."""
    if images is False and tower_paths(skeleton):
        return plan_for_text(analysis_copy(skeleton), plan)
    if images and plan.precision == "fp32":
        # Between a tower's graph and the decoder's, values have the model's own dtype.
        set_parameter_dtypes(skeleton, torch.float32)
    return plan
