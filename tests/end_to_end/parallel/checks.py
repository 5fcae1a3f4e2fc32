"""What each rank checks against plain autograd in one process."""

import torch
import torch.distributed as dist

import lorapass
from lorapass.execution.compiled_model import compiled_of
from tests.support.models import ragged_batch, tiny_model
from tests.support.reference import (
    assert_same_grads,
    assert_same_step,
    masks_of_step,
    randomize_adapter,
    transformed_pair,
)
from tests.support.shared_trace import under_each

# Token counts that 2, 3 and 4 do not divide, and fewer rows than ranks.
BATCHES = ((13, 7, 10, 3, 12), (5, 7))


def frozen_bytes(model):
    tensors = [*model.parameters(), *model.buffers()]
    return sum(t.untyped_storage().nbytes() for t in tensors if not t.requires_grad)


def assert_equal_on_all_ranks(tensors):
    own = torch.cat([tensor.flatten() for tensor in tensors])
    first = own.clone()
    dist.broadcast(first, 0)
    assert torch.equal(own, first)


def check_training(family, settings, batches=BATCHES, variants=(), **overrides):
    """Train under `settings`, or under each of their `variants`, which share the traces.

    Returns the number of weights that this rank holds of each site.
    """
    plain = tiny_model(family, **overrides)
    model, reference = transformed_pair(plain, **settings | (variants[0] if variants else {}))

    def check_from_the_start():
        randomize_adapter(model)
        model.zero_grad()
        compiled_of(model).dropout.steps = 0
        for value in reference.state.values():
            value.grad = None
        _check_steps_and_update(model, reference, batches)

    if variants:
        under_each(model, variants, check_from_the_start)
    else:
        _check_steps_and_update(model, reference, batches)
    sites = compiled_of(model).decisions.sites
    return {site.name: site.site.format.rows * site.site.format.cols for site in sites}


def _check_steps_and_update(model, reference, batches):
    """Accumulated steps, the norm, and an update."""
    plan = compiled_of(model).decisions.plan
    for step, lengths in enumerate(batches, 1):
        batch = ragged_batch(lengths, seed=step)
        if plan.dropout:
            reference.mask_of = masks_of_step(step, plan.dropout)
        if step == 2 and plan.pp == plan.dp == plan.microbatches == 1:
            loss = model(**batch).loss
            loss.backward()
            assert abs(loss - reference.step(batch)) < 1e-4
            assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)
        else:
            assert_same_step(model, reference, batch)

    expected = torch.cat([grad.flatten() for grad in reference.grads.values()]).norm()
    norm = lorapass.clip_grad_norm_(model, float(expected) / 2)
    torch.testing.assert_close(norm, expected, rtol=2e-3, atol=0)
    halved = {key: grad / 2 for key, grad in reference.grads.items()}
    assert_same_grads(lorapass.adapter_state(model, grads=True), halved)

    frozen = {k: v for k, v in model.state_dict(keep_vars=True).items() if not v.requires_grad}
    before = {key: value.clone() for key, value in frozen.items()}
    torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2).step()
    assert all(torch.equal(frozen[key], before[key]) for key in frozen)
    assert_equal_on_all_ranks([norm, *lorapass.adapter_state(model).values()])
