"""Tensor and sequence parallelism.

Bound layers keep their whole shapes, so a lowered graph is already right. These passes only remove
communication that they can prove redundant, and fuse what is left.
"""
