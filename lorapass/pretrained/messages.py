"""Wording that the refusals of this package share."""

from lorapass.utils.text import one_line  # noqa: F401
