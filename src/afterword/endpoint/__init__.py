"""OpenAI's and Anthropic's HTTP protocols, as a server that knows nothing of models."""

from importlib.util import find_spec

from afterword.errors import UsageError


def check_installed(*others: str) -> None:
    """Refuse to go on without the libraries that `server` imports, or these others of its extra."""
    if not all(map(find_spec, ("starlette", "uvicorn", *others))):
        raise UsageError("Agents and serving need an extra: pip install 'afterword[agents]'.")
