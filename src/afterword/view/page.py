"""Put the page together as one document, for the server and for the report alike."""

import base64
import hashlib
import html
import json
from importlib.resources import files

from afterword._support.json_types import JsonObject
from afterword._support.terminal import printable

_SCRIPTS = ("dom", "route", "chart", "overview", "samples", "episodes", "compare", "app")


def page(title: str, answers: JsonObject | None = None, plain_text: str = "") -> str:
    """Return the page's HTML. With `answers` it holds all that it shows, and can ask for nothing.

    `plain_text` is for a reader that runs no scripts.
    """
    static = files("afterword.view") / "static"
    style = (static / "page.css").read_text(encoding="utf-8")
    sources = [(static / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS]
    script = "\n".join(['"use strict";', *sources])
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    if answers is None:
        policy += "; connect-src 'self'"
    data = json.dumps(answers, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,">
<title>{html.escape(printable(title))} · afterword</title>
<style>{style}</style>
<header></header>
<main tabindex="-1"></main>
<noscript><pre>{html.escape(printable(plain_text))}
The curves and the samples need JavaScript.</pre></noscript>
<script type="application/json" id="answers">{data}</script>
<script>{script}</script>
</html>
"""


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
