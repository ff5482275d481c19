"""Arguments in, text out. Internal."""
