"""Our layers, and the patches that put them into a transformers model."""
