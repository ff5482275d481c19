"""Play episodes of several turns."""
