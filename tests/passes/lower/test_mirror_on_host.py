import torch
import torch.nn.functional as F

from lorapass.passes.fuse.fuse_loss import FuseLoss
from lorapass.passes.lower.mirror_on_host import MirrorOnHost
from tests.passes.programs import CPU, GPU, LOWERING, frozen, rewrite, tensor

HEAD = frozen(11, 8)


def mirrored(labels_of, target):
    def function(x, labels):
        return F.cross_entropy(F.linear(x, HEAD), labels_of(x, labels))

    inputs, passes = [tensor(3, 8), torch.tensor([1, 9, 4])], (FuseLoss(), MirrorOnHost())
    return rewrite(function, inputs, *LOWERING, *passes, target=target, tolerance=2e-2)


def test_a_gpu_gets_its_labels_from_the_host():
    change = mirrored(lambda x, labels: labels + 1, GPU)
    assert "on_host" not in change.before
    assert change.after[:3] == ["on_host", "getitem", "add"] and change.after.count("add") == 1


def test_labels_that_depend_on_activations_are_left_and_reported():
    change = mirrored(lambda x, labels: x.argmax(-1), GPU)
    assert change.is_nothing and "waits for the GPU" in change.reasons


def test_a_cpu_needs_no_mirror():
    assert mirrored(lambda x, labels: labels + 1, CPU).is_nothing
