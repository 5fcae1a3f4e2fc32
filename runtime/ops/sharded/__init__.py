"""The ops of tensor and sequence parallelism.

A *whole* value is the same on every rank, and so is its gradient. A *local* value is one rank's
selection of features, and the ranks' gradients for it add up to the true one. A *token shard* is
one rank's span of the flattened tokens, with its true gradient.
"""
