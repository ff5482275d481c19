"""Find the scale that a rubric states for its scores."""

import math
import re
from typing import NamedTuple


class Scale(NamedTuple):
    """The lowest and the highest score that a judge may give."""

    low: float
    high: float

    def holds(self, score: float) -> bool:
        return self.low <= score <= self.high

    def score(self, number: float, out_of: float | None) -> float:
        """Put a verdict such as 8/10 on this scale. On one with no known top, that is 8."""
        if out_of and out_of != self.high and 0 < self.high < math.inf:
            return number * self.high / out_of
        return number


UNIT = Scale(0.0, 1.0)  # what the judge is asked for where the rubric states none
UNBOUNDED = Scale(-math.inf, math.inf)

_WORDS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(value) for value, word in enumerate(_WORDS.split())} | {"hundred": "100"}
_SPELLED = re.compile(rf"\b(?:(?:a|one) (?=hundred))?({'|'.join(_DIGITS)})\b")
_VALUE = r"([-+]?\d{1,9}(?:\.\d{1,9})?)(?!\.?\d)"
_NUMBER = rf"(?<![\w.]){_VALUE}"
# A number that a noun follows counts something else, as in "2 to 3 sentences".
_NO_NOUN = (
    r"(?![a-z]|[ -](?!(?:points?|pts|stars?|marks?|percent|scale|score|rating|range|likert|if|for"
    r"|when|where|with|based|on|by|in|to|and|or|as|according|depending|using|how|otherwise|unless"
    r"|only|inclusive|considering|whether|the|that)\b)[a-z])"
)
_LABEL = r"(?: ?\([^()\n]{1,60}\))?"  # as in "1 (poor) to 5 (great)"
_RANGES = [
    re.compile(rf"{_NUMBER}%?{_LABEL} ?(?:to|through|[-\u2013\u2014]|\.\.) ?{_VALUE}{_NO_NOUN}"),
    re.compile(rf"between {_NUMBER}%?{_LABEL} and {_NUMBER}{_NO_NOUN}"),
    re.compile(rf"\[{_NUMBER}, ?{_NUMBER}\]"),
    re.compile(rf"(?:out of|scale of|\b[nx]/| /) ?{_VALUE}{_NO_NOUN}(?!{_LABEL} ?(?:to|-))"),
    re.compile(rf"{_NUMBER}[ -](?:point|star) (?:likert )?(?:scale|rating)"),
]
_LEVELS = [
    re.compile(
        r"\b(?:gives?|scores?|rate|rating|grade|award|assign|return|output|gets?|earns?|deserves?"
        rf"|otherwise|else)(?: it| them| of| is| an?| as|[:,])* {_NUMBER}{_NO_NOUN}"
    ),
    re.compile(rf"{_NUMBER} (?:if|when|otherwise|means|points?|pts|stars?|marks?)\b"),
    re.compile(rf"(?:^|[,;.] )[-*| ]*{_NUMBER}[* ]*(?:[:=|]|[-\u2013\u2014] |for\b)", re.M),
    re.compile(rf"(?:[a-z]:| =|->) {_NUMBER} *(?:[,;.]|$)", re.M),
]
_COUNT = re.compile(
    r"\b(?:score|give|return|output|report)(?: is| it| as| by)* (?:the|a) (?:number of|count)"
    r"|\bcount (?:the|how)|\ba point (?:for|if|per)|\bas a percentage"
)
_ADDS_UP = re.compile(
    r"\b(?:sum|total|add|for (?:each|every)|per|bonus|subtract|deduct|multiply)\b"
)


def rubric_scale(rubric: str) -> Scale:
    """Read a rubric's scale from a range, as in "from 1 to 5", or from levels, as in "give 10 if".

    One that adds up points, or has several ranges, has a scale of its own with no known ends.
    """
    text = _SPELLED.sub(lambda match: _DIGITS[match[1]], rubric.lower().replace("\u2212", "-"))
    ranges = [[float(x) for x in m.groups()] for each in _RANGES for m in each.finditer(text)]
    levels = [float(match[1]) for each in _LEVELS for match in each.finditer(text)]
    if not ranges and not levels:
        return UNBOUNDED if _COUNT.search(text) else UNIT
    # 0 is on every scale: judges give it to nonsense, which must not escape its score.
    stated = [0.0, *levels, *(number for ends in ranges for number in ends)]
    scale = Scale(min(stated), max(stated))
    if ranges:
        has_ends = len(ranges) == 1
    else:  # any other number may be a level too
        numbers = map(float, re.findall(_NUMBER, text))
        has_ends = scale.high > 0 and all(map(scale.holds, numbers)) and "point" not in text
    return scale if has_ends and not _ADDS_UP.search(text) else UNBOUNDED
