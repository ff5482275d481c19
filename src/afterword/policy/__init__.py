"""A causal language model made fast. Internal."""
