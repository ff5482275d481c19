"""Write what Ollama needs to import an export as it was trained."""
