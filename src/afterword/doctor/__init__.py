"""Reading a run: is it learning, what is wrong, and the report. Internal; needs no torch."""
