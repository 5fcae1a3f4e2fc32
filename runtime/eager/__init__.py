"""Bound weights outside a rewritten graph: lazy tensors that wait for their matmul."""
