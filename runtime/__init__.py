"""Ops, kernels and weight formats. Nothing here knows of FX."""
