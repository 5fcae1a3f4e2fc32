"""The heap of activations never hands out the same byte twice, and loses none."""

import copy
import random
import subprocess
import sys

import pytest
import torch

from lorapass.runtime.memory.heap import Heap, new_buffer, release_idle_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch allocates elsewhere")
LIKE = torch.zeros(1)


def test_random_lifetimes_keep_their_contents_and_leave_one_gap():
    rng, heap, live = random.Random(0), Heap(2**23), {}
    for number in range(2000):
        if (storage := heap.take(rng.randint(1, 2**19))) is not None:
            live[number] = torch.empty(0, dtype=torch.uint8).set_(storage).fill_(number % 251)
        del storage
        if number % 100 == 0:
            heap.release_idle_pages()
        while live and rng.random() < 0.48:
            dying = rng.choice(list(live))
            assert (live.pop(dying) == dying % 251).all()
    live.clear()
    assert heap.take(2**23 - 2**11) is not None
    assert heap.take(2**23 + 1) is None


def test_a_view_keeps_its_memory_and_the_next_step_finds_the_same_place():
    buffer = new_buffer(LIKE, (300, 400)).fill_(1)
    address, row = buffer.data_ptr(), buffer[7]
    del buffer
    assert new_buffer(LIKE, (300, 400)).zero_().data_ptr() != address
    release_idle_pages()
    assert row.all()
    del row
    assert new_buffer(LIKE, (300, 400)).data_ptr() <= address


@pytest.mark.parametrize("rows", [2, 500])
def test_a_buffer_is_an_ordinary_tensor(rows, tmp_path):
    buffer = new_buffer(LIKE, (rows, 3, 70), torch.bfloat16, (70, 70 * rows, 1)).normal_()
    assert buffer._base is None and buffer.transpose(0, 1).is_contiguous()
    torch.save(buffer, tmp_path / "saved")
    assert torch.equal(torch.load(tmp_path / "saved"), copy.deepcopy(buffer))
    assert torch.equal(buffer.clone(), buffer.share_memory_())


def test_torch_allocates_under_a_limit_on_address_space():
    program = """
import resource, torch
from lorapass.runtime.memory.heap import new_buffer
resource.setrlimit(resource.RLIMIT_AS, (2**44, 2**44))
assert new_buffer(torch.zeros(1), (2**20,)).untyped_storage().resizable()
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
