"""An MLP on the first of two ranks. Its graphs are checked by the verifier, and not run."""

import torch

from lorapass.passes.tensor_parallel.bucket_gradients import BucketGradients
from lorapass.passes.tensor_parallel.shard_regions import ShardRegions
from lorapass.passes.tensor_parallel.spell_slices import SpellSlices
from tests.passes.programs import LOWERING, BoundLinear, rewrite, tensor

UP, DOWN = BoundLinear(64, 128, role="column"), BoundLinear(128, 64, role="row")
SHARDING = (BucketGradients(), SpellSlices(), ShardRegions())


def mlp(x, between=torch.tanh):
    return x + DOWN(between(UP(x)))


def rewrite_sharded(function, *passes):
    return rewrite(lambda x: function(x), [tensor(2, 3, 64)], *LOWERING, *passes, runs=False)
