"""Measure a real step, to hold predictions against."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.models import ragged_batch


def full_batch(rows, tokens):
    batch = ragged_batch((tokens,) * rows)
    return {**batch, "labels": batch["input_ids"]}


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made inside have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Before the call, since `set_` gives its operand a buffer from our heap.
        given = {id(storage): storage for storage in _storages((args, kwargs))}
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.peak = max(self.peak, sum(self._live.values()))
        return result

    @classmethod
    def ignore_compile_internals(cls):
        return True


def _storages(values):
    tensors = (t for t in tree_leaves(values) if type(t) in (torch.Tensor, torch.nn.Parameter))
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
