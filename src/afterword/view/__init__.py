"""Read runs in a browser: the live view, and the report. Internal; needs no torch."""
