"""Set a run up, resume it and shut it down."""
