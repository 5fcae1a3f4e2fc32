"""Settings that change no result and shorten traces, which take most of the tests' time."""

import gc

import torch


def shorten_traces():
    # This cache of shapes pays from about ten layers. For two, it adds half to a trace.
    torch._dynamo.config.fake_tensor_cache_enabled = False
    # Collections would go through all that is imported, and in a forked child copy it.
    gc.freeze()
    gc.set_threshold(20_000)
