"""Notices for the user. They go through the `lorapass` logger, by default to stderr."""

import functools
import logging

logger = logging.getLogger("lorapass")


@functools.cache
def notice(message: str) -> None:
    """Report a slower path or something left alone, once per process."""
    logger.warning("lorapass: %s", message)
