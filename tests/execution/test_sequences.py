"""Random sequences of ordinary operations, on a transformed model and on plain autograd."""

import copy
import io
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lorapass
from lorapass.adapters.keys import parameters_by_key
from tests.support.models import quick_and_slow, ragged_batch
from tests.support.networks import SmallLm, Squared
from tests.support.reference import (
    assert_same_grads,
    masks_of_step,
    relative_error,
    transformed_pair,
)

DROPOUT, OPERATIONS = 0.2, 40
# The model's dtype, the plan's precision, and how far a tensor may be from the one in fp32.
PRECISIONS = {
    "fp32": (torch.float32, "fp32", 1e-3),
    "default": (torch.float32, "auto", 3e-2),
    "default-bf16": (torch.bfloat16, "auto", 3e-2),
    "fp16": (torch.float32, "fp16", 5e-3),
}


def halve_result(module, inputs, output):
    return output / 2


class Pair:
    """Each public method does one thing to both models, and compares what can be seen of it."""

    def __init__(self, precision, seed, folder):
        dtype, precision, self._tolerance = PRECISIONS[precision]
        recompute = "full" if seed % 2 else "auto"
        self._model, self._reference = transformed_pair(
            SmallLm().to(dtype), precision=precision, dropout=DROPOUT, recompute=recompute
        )
        self._draw, self._folder, self._steps = random.Random(seed), folder, 0
        self._unread = []

    def call_and_backward(self):
        batch, seed = self._next_batch(), self._draw.random()
        ours, theirs = (_use(model, batch, random.Random(seed)) for model in self._models)
        for name in theirs:
            self._assert_close(ours[name], theirs[name], name)
        self._assert_same_grads()

    def step(self):
        batch = self._next_batch()
        self._assert_close(lorapass.step(self._model, batch), self._reference.step(batch))
        self._assert_same_grads()

    def call_and_leave_the_logits_unread(self):
        batch = self._next_batch()
        with self._draw.choice([torch.enable_grad, torch.no_grad])():
            ours, theirs = (model(**batch) for model in self._models)
        self._unread.append((ours["logits"], theirs["logits"], batch["attention_mask"].bool()))
        for tensor in (ours["last"], *batch.values()):
            tensor.detach().zero_()

    def read_old_logits(self):
        while self._unread:
            ours, theirs, is_real = self._unread.pop()
            assert ours.isfinite().all()
            self._assert_close(ours[is_real], theirs[is_real])

    def update_the_adapter(self):
        with torch.no_grad():
            for key, parameter in parameters_by_key(self._model).items():
                self._reference.state[key].copy_(parameter.add_(parameter.roll(1), alpha=0.3))

    def write_to_a_weight(self):
        name = self._draw.choice(["embedding", "lm_head"])
        for model in self._models:
            model.get_submodule(name).weight.data[self._steps :: 3].neg_()
        mode = self._draw.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])
        with mode(), pytest.raises(lorapass.LorapassError, match="cannot be written to"):
            self._model.up.weight.data[0] += 1

    def flip_the_mode(self):
        for model in self._models:
            model.train(not model.training)

    def add_or_remove_a_hook(self):
        for model in self._models:
            hooks = model.down._forward_hooks
            if keys := [key for key, hook in hooks.items() if hook is halve_result]:
                del hooks[keys[0]]
            else:
                model.down.register_forward_hook(halve_result)

    def go_on_with_a_copy(self):
        original, stream = self._model, io.BytesIO()
        torch.save(original, stream)
        stream.seek(0)
        self._model = self._draw.choice(
            [copy.deepcopy(original), torch.load(stream, weights_only=False)]
        )
        _wipe_the_adapter(original)

    def save_and_load(self):
        state = copy.deepcopy(self._model.state_dict())
        lorapass.save_adapter(self._model, self._folder)
        _wipe_the_adapter(self._model)
        if self._draw.random() < 0.5:
            self._model.load_state_dict(state)
        else:
            lorapass.load_adapter(self._model, self._folder)

    @property
    def _models(self):
        return self._model, self._reference.model

    def _next_batch(self):
        self._steps += self._model.training
        masks = masks_of_step(self._steps, DROPOUT)
        self._reference.mask_of = masks if self._model.training else None
        lengths = [self._draw.randint(5, 14) for _ in range(self._draw.randint(2, 4))]
        return ragged_batch(lengths, seed=self._draw.randrange(1000))

    def _assert_close(self, ours, theirs, name=""):
        assert relative_error(ours.detach().float(), theirs.detach()) < self._tolerance, name

    def _assert_same_grads(self):
        ours = lorapass.adapter_state(self._model, grads=True)
        assert_same_grads(ours, self._reference.grads, self._tolerance)
        for parameter in (*self._model.parameters(), *self._reference.state.values()):
            parameter.grad = None


def _wipe_the_adapter(model):
    for parameter in parameters_by_key(model).values():
        parameter.data.zero_()


def _use(model, batch, draw):
    """One call and its backward, with hooks, edits and further terms. Returns what they saw."""
    if draw.random() < 0.3:
        output = checkpoint(model, **batch, use_reentrant=False)
    else:
        output = model(**batch)
    is_real = batch["attention_mask"][..., None]
    seen, watched, loss = {"loss": output["loss"]}, {}, output["loss"]
    for name in ("logits", "hidden", "last"):
        if draw.random() < 0.3:
            output[name].register_hook(lambda grad, name=name: seen.setdefault(name, grad) * 3)
            watched[name] = "hook"
        elif draw.random() < 0.3:
            output[name].retain_grad()
            watched[name] = "retained"
    if draw.random() < 0.5:
        logits = output["logits"]
        # torch's own logits are a view, whose hooks miss what follows an op in place.
        if draw.random() < 0.5 and "logits" not in watched:
            logits.mul_(2)
        term = draw.choice(
            [Squared.apply, lambda x, weights: (x.float().square() * weights).mean()]
        )
        loss = loss + term(logits, is_real)
    loss.backward()
    return seen | {name: output[name].grad for name, way in watched.items() if way == "retained"}


CASES = [(precision, seed) for precision in PRECISIONS for seed in range(3)]


@pytest.mark.parametrize(("precision", "seed"), quick_and_slow(CASES, [("default-bf16", 0)]))
def test_a_sequence_gives_what_plain_autograd_gives(precision, seed, tmp_path):
    pair = Pair(precision, seed, tmp_path)
    names = [name for name in vars(Pair) if not name.startswith("_")]
    draw = random.Random(f"{precision} {seed}")
    others = draw.choices(
        ["call_and_backward", "step", *names[2:5]], [12, 1, 2, 1, 1], k=OPERATIONS
    )
    sequence = names + others[len(names) :]
    draw.shuffle(sequence)
    for name in (*sequence, "call_and_backward", "read_old_logits"):
        print(name)
        getattr(pair, name)()
