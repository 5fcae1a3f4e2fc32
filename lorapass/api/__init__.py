"""The public functions that transform, load, train and sample a model."""
