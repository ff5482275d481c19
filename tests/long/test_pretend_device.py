"""Every method on a second device, which needs a process of its own and a C++ compiler."""

import subprocess
import sys
from pathlib import Path


def test_on_the_pretend_device():
    checks = Path(__file__).with_name("pretend") / "checks.py"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--show-capture=stderr", checks],
        check=True,
        timeout=900,
    )
