"""Read a checkpoint's tensors one at a time, under the model's own names."""
