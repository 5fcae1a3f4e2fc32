"""The output head fused with its loss."""
