"""Experiments that take too long for the tests. Run one as `python -m benchmarks.klpo.reviews`."""
