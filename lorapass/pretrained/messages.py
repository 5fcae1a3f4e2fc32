"""Wording that the refusals of this package share."""

FLOATS_ONLY = "Name its fp32, bf16 or fp16 original: lorapass quantizes while it loads"


def one_line(error: Exception) -> str:
    """Another library's error, fit to end one of our messages."""
    return " ".join(str(error).split()) or type(error).__name__
