"""One step of a running softmax over chunks of logits."""

import math

import torch
from torch import Tensor

from lorapass.runtime.kernels import operations_for


def scan_logits(
    logits: Tensor,
    labels: Tensor,
    first_class: int,
    peak: Tensor,
    others: Tensor,
    label_logits: Tensor,
) -> Tensor:
    """Take in the fp32 `logits [tokens, n]` of the classes from `first_class` on.

    The last three are fp32 `[tokens, 1]`, and change in place: `peak`, which must start finite, is
    the largest logit so far, `others` sums `exp(logit - peak)` over all classes but the label, and
    `label_logits` gets each label's logit when it passes. `logits` become those exponentials, with
    0 at a label. Returns `exp(old peak - peak)`, by which earlier exponentials have shrunk.
    """
    if (operations := operations_for(logits.device)) is not None:
        return operations.scan_logits(logits, labels, first_class, peak, others, label_logits)
    columns = labels - first_class
    (here,) = ((columns >= 0) & (columns < logits.shape[1])).nonzero(as_tuple=True)
    label_logits[here, 0] = logits[here, columns[here]]
    new_peak = torch.maximum(peak, logits.amax(1, keepdim=True))
    decay = (peak - new_peak).exp_()
    peak.copy_(new_peak)
    logits[here, columns[here]] = -math.inf
    others.mul_(decay).add_(logits.sub_(peak).exp_().sum(1, keepdim=True))
    return decay
