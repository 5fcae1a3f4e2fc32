"""Divide a batch among replicas and micro-batches without changing the result."""
