"""Find keys and passwords in text, and mask them before the text is stored or shown.

A key is known by its place (`--api-key X`), by its form (`sk-...`), or by being the value of a
variable such as SEARCH_API_KEY.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from afterword._support.json_types import JsonValue

MASK = "<hidden>"

# A password can be any word. A "key" or a "token" may also be a column's name, or a word of text.
_SURELY_SECRET = re.compile(
    r"(api|access|auth|secret|private)[-_]?(key|token)$|secret$|passw(or)?d$|passphrase$"
    r"|authorization$",
    re.IGNORECASE,
)
_MAYBE_SECRET = re.compile(
    r"(key|token|auth|credentials?|cookie|(\b|_)(pass|pat|sig))([-_]?\d+)?$", re.IGNORECASE
)

# These look ahead for the value, so that a name inside it is found too: --env API_KEY=X.
_VALUE = r"""(?=\\?(?:"(?P<double>[^"\\]*)|'(?P<single>[^']*)|(?P<bare>[^\s"'\\&;|,)}]{1,4096})))"""
_SCHEME = r"(?:(?:Bearer|Basic|Token) +)?"
_NAMED = [
    re.compile(rf"""(?<![\w-])(?P<name>[\w-]+)\\?["']?(?:=|: *){_SCHEME}{_VALUE}""", re.IGNORECASE),
    re.compile(rf"(?<![\w-])(?P<name>-[\w-]+)[\s\\]+(?!-){_VALUE}"),
]
_RECOGNISABLE = [
    re.compile(r"://[^\s/:@]*:([^\s/@]+)@"),  # a URL's password
    re.compile(r"\bBearer +([\w.~+/=-]{8,})"),
    re.compile(
        r"(?<![\w-])((?:sk-|tvly-|xai-|pplx-|nvapi-|glpat-|xox[bp]-)[\w-]{12,}"
        r"|(?:hf_|gsk_|gh[pos]_|github_pat_|sk_live_|AIza|AKIA)[A-Za-z0-9][\w-]{15,}(?![\w.]))"
    ),
]
_VARIABLE = re.compile(r"\$[A-Za-z_{(]|%\w+%|`")  # the shell fills it in

_hidden: set[str] = set()


def hide(secret: str) -> None:
    """Mask a key wherever it appears in this process's later text, unless it is a mere word."""
    if _looks_random(secret):
        _hidden.add(secret)


def hide_within(value: object, name: str = "") -> None:
    """Pass to `hide` each key in a command, or in JSON-like data."""

    def hidden(name: str, text: str) -> str:
        if _is_secret(name, text):
            hide(text)
        for start, end in _spans(text):
            hide(text[start:end])
        return text

    _map_text(hidden, value, name)


def masked(text: str) -> str:
    """Mask every key in a setting or a message."""
    parts, position = [], 0
    for start, end in sorted(_spans(text)):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return without_known("".join([*parts, text[position:]]))


def masked_values(value: JsonValue, name: str = "") -> JsonValue:
    """Mask every key in JSON-like data, where a field's name can also give a key away."""
    return _map_text(lambda key, text: MASK if _is_secret(key, text) else masked(text), value, name)


def without_known(value: JsonValue) -> JsonValue:
    """Mask only the keys given to `hide` and those in the environment, and guess at no others.

    This is for data, such as a chat: text, or lists and dicts of it.
    """
    variables = {x for name, x in os.environ.items() if _looks_random(x) and _is_secret(name, x)}
    secrets = sorted(_hidden | variables, key=len, reverse=True)

    def replaced(_: str, text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, MASK)
        return text

    return _map_text(replaced, value)


@contextmanager
def masked_arguments() -> Iterator[None]:
    """Mask the keys in this process's command line, which trackers upload when they start."""
    originals = sys.argv, sys.orig_argv
    sys.argv, sys.orig_argv = ([masked(x) for x in arguments] for arguments in originals)
    try:
        yield
    finally:
        sys.argv, sys.orig_argv = originals


def _map_text(change: Callable[[str, str], str], value: JsonValue, name: str = "") -> JsonValue:
    """Copy JSON-like data, with `change(name of its field, text)` in the place of each text."""
    if isinstance(value, dict):
        return {key: _map_text(change, item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(change, item, name) for item in value]
    return change(name, value) if isinstance(value, str) else value


def _spans(text: str) -> list[tuple[int, int]]:
    spans = [match.span(1) for pattern in _RECOGNISABLE for match in pattern.finditer(text)]
    for pattern in _NAMED:
        for match in pattern.finditer(text):
            group = match.lastgroup or 0  # the value, however it was quoted
            if _is_secret(match["name"], match[group]):
                spans.append(match.span(group))
    return [(start, end) for start, end in spans if not _VARIABLE.match(text, start)]


def _is_secret(name: str, value: str) -> bool:
    if _SURELY_SECRET.search(name):
        return bool(value)
    is_path_or_tag = value.startswith(("/", "./", "~", "<"))
    return bool(_MAYBE_SECRET.search(name)) and _looks_random(value) and not is_path_or_tag


def _looks_random(value: str) -> bool:
    return len(value) >= (8 if any(map(str.isdigit, value)) else 14)
