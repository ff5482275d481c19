"""The sandbox of the reward `code`, as a tool that the model can call."""

import threading
from functools import cache

from afterword.rewards.code.running import Runner, most_at_once, require_sandbox

_SECONDS = 5.0
_MOST_CHARACTERS = 2000  # that the model is shown of each stream


def run_python(code: str) -> str:
    """Run a Python program, and return what it prints. Nothing is kept between calls.

    Args:
        code: The program. It may import only the standard library.
    """
    require_sandbox()
    with _places():
        output = Runner(_SECONDS).script(code)
    parts = [_shortened(output.stdout), _shortened(output.stderr)]
    if output.failure and output.failure not in parts[1]:
        parts.append(f"Error: {output.failure}")
    return "\n".join(filter(None, parts)) or "The program printed nothing."


@cache
def _places() -> threading.Semaphore:
    return threading.Semaphore(most_at_once())


def _shortened(text: str) -> str:
    text, half = text.rstrip(), _MOST_CHARACTERS // 2
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
