"""Change a model once, as its decisions say: quantize, shard and add adapters."""
