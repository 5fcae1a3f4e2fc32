"""The base classes and helpers that all ops share."""
