"""Diagnose a run: whether it learns, what is wrong, and the report. Internal; needs no torch."""
