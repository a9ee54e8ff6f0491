import os
import platform
import subprocess
import sys

import pytest

# Prints how many pages a later step has to get back from the system.
STEPS = """
import resource, sys, unittest.mock
sys.modules["torch"] = unittest.mock.MagicMock()  # its import would take all of the time
from fedsim.clients.memory import keep_freed_memory
keep_freed_memory()
for step in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**24 for _ in range(6)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def pages(**settings):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    return int(subprocess.check_output([sys.executable, "-c", STEPS], env=environment | settings))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_unless_the_user_says_otherwise():
    assert pages() < 10 < pages(MALLOC_TRIM_THRESHOLD_="131072")
