import pytest

from lorapass.notices import notice


@pytest.fixture(autouse=True)
def fresh_notices():
    notice.cache_clear()
