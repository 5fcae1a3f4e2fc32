"""Sharding propagation: carry a row-parallel linear's demand back through the ops before it."""
