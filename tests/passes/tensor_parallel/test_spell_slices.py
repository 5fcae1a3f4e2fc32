import pytest

from lorapass.passes.tensor_parallel.spell_slices import SpellSlices
from tests.passes.programs import rewrite, tensor

SLICES = {
    "chunk": lambda x: x.chunk(2, dim=-1)[1],
    "split": lambda x: x.split([1, 3, 2], 1)[1],
    "unbind": lambda x: x.unbind(1)[4],
    "narrow": lambda x: x.narrow(1, 2, 3),
    "select": lambda x: x.select(-1, 2),
}


@pytest.mark.parametrize("name", SLICES)
def test_each_slice_becomes_an_index(name):
    change = rewrite(SLICES[name], [tensor(2, 6)], SpellSlices())
    assert name in change.before and change.after == ["getitem"]


def test_a_slice_from_the_end_is_left():
    assert rewrite(lambda x: x.narrow(1, -2, 2), [tensor(2, 6)], SpellSlices()).is_nothing
