import pytest

from lorapass.notices import forget_notices


@pytest.fixture(autouse=True)
def fresh_notices():
    forget_notices()
