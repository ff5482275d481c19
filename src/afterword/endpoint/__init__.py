"""OpenAI's HTTP protocol, as a server that knows nothing of models."""

from importlib.util import find_spec

from afterword.errors import UsageError


def check_installed() -> None:
    """Refuse to go on without the libraries that `server` imports."""
    if not all(map(find_spec, ("starlette", "uvicorn"))):
        raise UsageError("Agents and serving need a server: pip install 'afterword[agents]'.")
