"""Open, merge and save models."""
