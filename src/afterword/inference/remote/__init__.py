"""Evaluate a model behind an OpenAI-compatible server, which takes and gives text, not ids."""
