"""What a plan's automatic settings come to on this machine, for people and for records."""

from typing import Any

import torch
from torch import nn

from lorapass.config.plan import Plan
from lorapass.distributed.devices import describe_device
from lorapass.execution.compiled_model import compiled_of
from lorapass.runtime.kernels import kernel_for
from lorapass.runtime.kernels.cpu.blas import BlasKernel
from lorapass.runtime.kernels.cpu.processor import TIMED_PATHS
from lorapass.runtime.ops.linear.site import compute_dtype_for


def describe(model: nn.Module) -> str:
    """One line on the kernel path and the compute dtype that run."""
    plan, device = _plan_and_device(model)
    group = compiled_of(model).mesh.tp
    ranks = f"; {plan.world_size} ranks" if plan.world_size > 1 else ""
    return (
        describe_kernel(plan, device)
        + (", int8 backward" if compiled_of(model).int8.is_on(device) else "")
        + ranks
        + (f", tp through {group.link_of(device)}" if group else "")
        + describe_untimed(device)
    )


def resolved_choices(model: nn.Module) -> dict[str, Any]:
    """What the plan's "auto" settings come to, for this model on this machine."""
    plan, device = _plan_and_device(model)
    return {
        "kernel": kernel_for(device).name,
        "arithmetic": _compute_dtype_name(plan, device),
        "int8_backward": "on" if compiled_of(model).int8.is_on(device) else "off",
        "recompute": "full" if plan.recompute == "full" else "none",
        **({"link": group.link_of(device)} if (group := compiled_of(model).mesh.tp) else {}),
    }


def describe_kernel(plan: Plan, device: torch.device) -> str:
    compute_dtype = _compute_dtype_name(plan, device)
    return f"kernel {kernel_for(device).name}, {compute_dtype} matmuls, {describe_device(device)}"


def describe_untimed(device: torch.device) -> str:
    """A clause on the products that stay native under `blas`, where they were never timed."""
    kernel = kernel_for(device)
    if not isinstance(kernel, BlasKernel) or kernel.operations.name in TIMED_PATHS:
        return ""
    return (
        "; scans, generation's attention and attention with bias, sinks, cap or dropout use "
        "lorapass's own products, untimed on this CPU"
    )


def _compute_dtype_name(plan: Plan, device: torch.device) -> str:
    return str(compute_dtype_for(plan.precision, device)).removeprefix("torch.")


def _plan_and_device(model: nn.Module) -> tuple[Plan, torch.device]:
    compiled = compiled_of(model)
    return compiled.decisions.plan, compiled.device
