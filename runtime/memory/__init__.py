"""Where tensors live: the heap of activations, glibc's settings, and copies to and from a GPU."""
