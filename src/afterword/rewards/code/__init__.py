"""The reward `code`, and the sandbox in which it runs a model's programs."""
