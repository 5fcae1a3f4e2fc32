"""Passes that choose the dtypes of activations and the scales of gradients."""
