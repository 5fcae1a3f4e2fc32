"""The `Target` that this process is: the one place where a compilation asks its environment."""

import torch

from lorapass.passes.ir.program import Program
from lorapass.passes.ir.target import Target
from lorapass.runtime.kernels import kernel_for
from lorapass.runtime.ops.linear.site import compute_dtype_for


def local_target(precision: str, device: torch.device) -> Target:
    """The target for tensors on `device`, with the kernel and the autocast state of this moment."""
    return Target(
        device.type,
        kernel_for(device).name,
        compute_dtype_for(precision, device),
        torch.is_autocast_enabled(device.type),
    )


def traced_device(program: Program) -> torch.device:
    """The accelerator on which some of its tensors were traced, or else the CPU."""
    devices = (node.meta["device"] for node in program.nodes if "device" in node.meta)
    return next((each for each in devices if each.type not in ("cpu", "meta")), torch.device("cpu"))


def mark_host_tensors(program: Program) -> None:
    """Mark the CPU tensors of a graph that was traced on an accelerator."""
    if traced_device(program).type != "cpu":
        for node in program.nodes:
            if "device" in node.meta and node.meta["device"].type == "cpu":
                node.meta["on_host"] = True
