"""The backward in int8, and the trial that decides on it. `Int8Backward` is the only way in."""

from lorapass.execution.int8.choice import Int8Backward

__all__ = ["Int8Backward"]
