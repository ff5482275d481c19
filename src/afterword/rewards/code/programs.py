"""Take the program from a model's reply."""

import re
from collections.abc import Sequence

from afterword.rewards.code.layouts import completed, starter_of

# A block that the token limit cut off runs to the end of the reply.
_BLOCK = re.compile(r"^( *)```[ \t]*([\w+]*)[^\n`]*\n(.*?)(?:^ *```|```\s*\Z|\Z)", re.M | re.S)
_PYTHON = ("", "py", "python", "python3")


def program_of(reply: str, prompt: object, names: Sequence[str]) -> list[str]:
    """Return the sources that make up a reply's program, to be run in turn.

    `names` are those that the tests need. A prompt that is the start of a program comes first.
    """
    if isinstance(prompt, str) and prompt.count("```") % 2:  # the prompt has opened the block
        reply = prompt[prompt.rindex("```") :] + reply
    blocks = [
        re.sub(rf"(?m)^{indent}", "", code)
        for indent, language, code in _BLOCK.findall(reply)
        if language.lower() in _PYTHON
    ]
    # An example of its use often follows the program.
    defining = [x for x in blocks if any(defines(x, name) for name in names)]
    code = (defining or blocks or [reply])[-1]
    starter = starter_of(prompt)
    if not starter:
        return [code]
    if isinstance(prompt, str) and not blocks:
        return [starter + code]
    is_body = code.lstrip("\n").startswith((" ", "\t"))
    return [f"{starter.rstrip()}\n{code}"] if is_body else [completed(starter), code]


def defines(code: str, name: str) -> bool:
    return bool(re.search(rf"^(def |class ){name}\b|^{name} *=", code, re.M))
