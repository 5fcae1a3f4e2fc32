"""`python -m tests.gpu.ranks DEVICE` checks layouts of two ranks against plain autograd."""

import os
import sys

import torch.distributed as dist

import lorapass
from lorapass.cli.launcher import launch
from lorapass.distributed.agreement import from_everyone
from lorapass.distributed.devices import choose_device
from lorapass.distributed.mesh import join
from lorapass.execution.compiled_model import compiled_of
from lorapass.verifying.running import run_and_compare
from lorapass.verifying.subjects import in_memory
from tests.support.models import ragged_batch, tiny_model

LAYOUTS = {
    "mc2": {"tp": 2, "mc2": "on", "precision": "fp32"},
    "sequence": {"tp": 2, "sp": True, "mc2": "on", "dropout": 0.1, "precision": "fp32"},
    "plain": {"tp": 2, "sp": True, "mc2": "off"},
    "stages": {"pp": 2, "microbatches": 2, "precision": "fp16"},
    "replicas": {"dp": 2, "precision": "fp16"},
}


def main(device_name, *names):
    device, batch = choose_device(device_name), ragged_batch((40, 9, 23, 31))
    for name in names or LAYOUTS:
        join(plan := lorapass.Plan(rank=4, **LAYOUTS[name]))
        subject = in_memory(tiny_model("llama", head_dim=16), name, device=device)
        comparison, model = run_and_compare(subject, plan, batch)
        assert comparison.matches, f"{name}: {comparison}"
        if (scale := compiled_of(model).loss_scale) is not None:
            scale.value = 2.0**24  # It overflows, though not on all ranks alike.
            lorapass.step(model, batch)
            assert len(set(from_everyone(scale.value))) == 1 and scale.value < 2**24
            assert lorapass.clip_grad_norm_(model, 1.0).isfinite()
        if dist.get_rank() == 0:
            print(name, "matches", flush=True)


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(launch(["-m", "tests.gpu.ranks", *sys.argv[1:]], 2))
    main(*sys.argv[1:])
