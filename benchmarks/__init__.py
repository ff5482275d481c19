"""Experiments that take too long for the tests. Run one as `python -m benchmarks.klpo.reviews`."""

import sys
from pathlib import Path

# Tiny models, short runs and stand-in servers, which the tests use too.
sys.path.append(str(Path(__file__).parents[1] / "testbed"))
