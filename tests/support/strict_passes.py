"""For a user, a crash in a standard pass is a notice and a slower call. In a test it fails."""

from lorapass.passes.manager import OUR_FAULT


def refuse_crashed_passes(record):
    """A filter for lorapass's logger."""
    assert OUR_FAULT not in record.getMessage(), record.getMessage()
    return True
