"""The trial that decides whether a model's backward is in int8."""
