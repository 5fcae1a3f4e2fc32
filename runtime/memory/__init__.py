"""Where tensors live: the heap of activations, glibc's settings, and copies between host and GPU."""
