"""Sampling: prompts in; ids, log-probs and endings out."""
