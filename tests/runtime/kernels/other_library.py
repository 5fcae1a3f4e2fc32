"""A pytest plugin: the tests use the library in `TESTED_LIBRARY`, not the installed one."""

import os
from pathlib import Path

from lorapass.runtime.kernels import select

select.find_library = lambda: Path(os.environ["TESTED_LIBRARY"])
