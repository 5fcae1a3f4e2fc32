"""`verify`: run a plan, and compare its loss and gradients with plain autograd's."""

from lorapass.verifying.comparison import Comparison, Verification
from lorapass.verifying.running import verify

__all__ = ["Comparison", "Verification", "verify"]
