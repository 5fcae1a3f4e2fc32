"""The binding of the native library in `csrc/`."""
