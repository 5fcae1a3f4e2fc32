"""Imported once by the process that the sweep's ranks are forked from."""

import gc

import torch

import tests.families.measuring
import tests.parallel.warm

# This cache of shapes pays from about ten layers. For two, it adds half to a trace.
torch._dynamo.config.fake_tensor_cache_enabled = False
tests.families.measuring.measure("mistral", "one")
# A collection in a child would go through, and so copy, all that is here.
gc.freeze()
