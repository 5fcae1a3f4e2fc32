import pytest
import torch


@pytest.fixture(autouse=True)
def untraced():
    """What is saved does not depend on the passes."""
    with torch.compiler.set_stance("force_eager"):
        yield
