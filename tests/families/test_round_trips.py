"""For every text and multimodal family, training, PEFT and the merge give the same logits."""

import pytest
import torch

from tests.families.round_trip import DECLARED, NothingToCompare, check_round_trip
from tests.support.models import quick_and_slow

# Each of them has a tiny model, so these are never skipped.
_QUICK = ["falcon_h1", "jamba", "llava", "qwen3_5_moe"]


@pytest.mark.parametrize("family", quick_and_slow(sorted({*DECLARED, *_QUICK}), _QUICK))
def test_round_trip(family, tmp_path):
    try:
        with torch.compiler.set_stance("force_eager"):
            check_round_trip(family, tmp_path)
    except NothingToCompare as error:
        if family in _QUICK and family in DECLARED:
            raise
        pytest.skip(str(error))
