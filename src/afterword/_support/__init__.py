"""Plumbing that any part may use: atomic writes, seeds, the stopwatch, the terminal."""
