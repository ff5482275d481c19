"""Our layers, which take the place of a model's own on the fast path."""
