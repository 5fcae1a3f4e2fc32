"""What glibc does with a freed buffer, under the user's own settings."""

import os
import platform
import subprocess
import sys

import pytest

from lorapass.runtime.memory import glibc

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

KEPT_PAGES = """
import runpy, sys
resident = lambda: int(open("/proc/self/statm").read().split()[1])
runpy.run_path(sys.argv[1])["keep_freed_pages"]()
before = resident()
size = 2**24
len(b"x" * size)
print(resident() - before)
"""


@pytest.mark.parametrize(
    ("environment", "is_kept"),
    [
        ({}, True),
        ({"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}, True),
        ({"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}, False),
        ({"MALLOC_MMAP_THRESHOLD_": "65536"}, False),
    ],
)
def test_freed_pages_are_kept_unless_the_user_sets_a_threshold(environment, is_kept):
    command = [sys.executable, "-c", KEPT_PAGES, glibc.__file__]
    pages = int(subprocess.check_output(command, env={**os.environ, **environment}))
    assert (pages * os.sysconf("SC_PAGESIZE") > 2**23) == is_kept
