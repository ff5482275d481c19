"""Find the final answer in a completion.

math-verify joins every box in a text, prefers some phrases to a later correction, and knows neither
`<answer>` nor `####`. So the last marked answer is found here, and math-verify reads only that.
"""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
# Between the boxes of one answer in parts, as in "$x = \boxed{1}$ and $y = \boxed{2}$".
_JOINER = re.compile(
    r"(?:[\s$]|\\[()\[\]])*+(?:,\s*)?(?:,|and|or)(?:[\s$]|\\[(\[])*+(?:\w\s*=\s*)?"
)
_HEADING = re.compile(r"^#+ +\**\d+(?:\.\d+)*(?:[.):]\** +(?=\S)| +(?=[A-Z]))(?=.*\n\s*\S)", re.M)
_NUMBER = r"[-+\u2212]?(?:\\?\$)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
# What follows a number and is part of its value, as in "80 + 66" and "2\sqrt{3}".
_MORE = r"(?: *(?:[-+*/^=\u00d7\u00f7] *[\d({\\]|\\[a-z])[^\n$]*?(?= [a-zA-Z]{2}|[\n$]|\Z)|%)?"
_MARKS = [
    re.compile(r"<answer>(.*?)(?:</answer>|(?=<answer>)|\Z)", re.S),
    re.compile(rf"####[\s*]*+(\$[^$\n]*[\\^][^$\n]*\$|{_NUMBER}{_MORE})"),
]
_CORRECTION = re.compile(
    rf"answer(?: is:?|:)[\s*]*+({_NUMBER}(?:/\d+)?|\$[^$\n]+\$)\**(?:[.!](?!\S)| *$)", re.I | re.M
)
# What shows that a number is whole: a line break, a new sentence, a word, or a closing delimiter.
_ENDED = re.compile(r"(?<=\$)|\*\*|[.!]? *\r?\n|[.!] |,? +[a-zA-Z]{2,}\W")


def final_answer(text: str, finished_only: bool = False) -> tuple[str, bool]:
    """Return the last marked answer and True, or else the text and False.

    A box that never closes is an empty answer: the one before it was being withdrawn.
    `finished_only` passes over marks that more text could change, as "#### 9" could become 91.
    """
    text = _HEADING.sub("", text)  # "#### 2. Finish" is Markdown, not GSM8K's mark
    found = [match for pattern in _MARKS for match in pattern.finditer(text)]
    marks = [(x.start(), x.end(), x[1]) for x in found if not finished_only or _is_finished(x)]
    marks += _boxes(text, finished_only)
    if not marks:
        return text, False
    _, end, answer = max(marks)
    corrections = [
        match[1]
        for match in _CORRECTION.finditer(text, end)
        if not finished_only or _ENDED.match(text, match.end(1))
    ]
    return [answer, *corrections][-1], True


def _is_finished(mark: re.Match[str]) -> bool:
    if mark[0].startswith("<answer>"):
        return mark[0].endswith("</answer>")
    return bool(_ENDED.match(mark.string, mark.end()))


def _boxes(text: str, finished_only: bool) -> list[tuple[int, int, str]]:
    """List each boxed answer's start, end and content."""
    boxes: list[tuple[int, int, str]] = []
    position = 0
    while box := _BOX.search(text, position):
        content, end = _argument(text, box.end())
        if finished_only and not text.startswith("{", box.end()) and end == len(text):
            content = ""  # "\boxed 2" has no brace to close it
        if boxes and content and _JOINER.fullmatch(text, position, box.start()):
            content = f"{boxes.pop()[2]}, {content}"
        boxes.append((box.start(), end, content))
        position = end
    return boxes


def _argument(text: str, start: int) -> tuple[str, int]:
    """Read a LaTeX command's argument; return it with where it ends."""
    if not text.startswith("{", start):
        number = re.compile(_NUMBER).match(text, start)
        return (number[0], number.end()) if number else ("", start)
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()], brace.end()
        if brace[0] == r"\b" and _BOX.match(text, brace.start()):  # the inner or later box counts
            return "", brace.start()
    return "", len(text)
