"""Diagnose a run: whether it learns, and what is wrong. Internal; needs no torch."""
