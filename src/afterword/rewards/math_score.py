"""The reward `math`: math-verify's comparison, with the checks that training needs on top."""

import math
import re
import threading
from functools import lru_cache
from typing import Any

from afterword.rewards.final_answer import final_answer
from afterword.rewards.units import without_units

_DELIMITED = re.compile(r"(?<!\\)\$[^$]+(?<!\\)\$|(?<!\\)\\[(\[]")
_WORD = re.compile(r" (?!sin|cos|tan|log|exp|sqrt|and)[a-zA-Z]{3}|[a-zA-Z]: ")
# sympy writes out 1E999999999 in native code, which no time limit can interrupt.
_HUGE = re.compile(r"[\d.]E[-+]?\d{5}")
# Plain spellings that math-verify reads in a sentence and misreads in LaTeX.
_RESPELLINGS = [
    (re.compile(r"\A\*\*|\*\*\Z|[\u00b0\u20ac\u00a3\u00a5]"), ""),
    (re.compile(r"^([-+]?[\d.]+)e([-+]\d+|\d+)$"), r"\1E\2"),  # or e is Euler's number
    (re.compile(r"^-?\d{1,3}( \d{3})+$"), lambda match: match[0].replace(" ", "")),
]
_POWER_OF_TEN = re.compile(r"(^|\\times|\\cdot)\s*10\^\{?-?\d+\}?\s*$")
_OPERATION = re.compile(
    r"[\d)}]\s*(([-+*\u00d7\u00f7]|\\times|\\cdot|\\div)\s*[-\d({\\]|\^\s*[({]?\s*-?\d)"
)
_DIVISION = re.compile(r"\d\s*/\s*\d|\\d?frac")


def math_score(completion: str, answer: str, is_cut_off: bool = False) -> float | None:
    """Score 1 if the final answers are mathematically equal; None if the row's is unreadable.

    A completion that was cut off needs a finished mark, which nothing after it has withdrawn.
    """
    expected = _expected(answer)
    if not expected:
        return None
    last = final_answer(completion)
    if is_cut_off:
        finished, is_marked = final_answer(completion, finished_only=True)
        if not is_marked or (finished != last[0] and not _score(finished, is_marked, expected)):
            return 0.0
    return _score(*last, expected)


def _score(text: str, is_marked: bool, expected: list[Any]) -> float:
    import math_verify  # slow to import

    found = _parse_answer(text) if is_marked else _parse(without_units(text))
    if not found or (_is_unworked(found, expected[0]) and not _is_unworked(expected, expected[0])):
        return 0.0
    # math-verify rounds to 6 places, where all smaller numbers are equal. Keep 4 digits of each.
    zeros = _leading_zeros(expected[0], found[0])
    equal = math_verify.verify(
        expected,
        found,
        float_rounding=max(6, zeros + 4),
        numeric_precision=max(15, zeros + 10),
        timeout_seconds=_seconds(),
    )
    return float(equal)


@lru_cache(maxsize=4096)  # a group's completions share it
def _expected(answer: str) -> list[Any]:
    """Parse a row's answer: bare, or a worked solution that ends in `####` or a box."""
    if "####" in answer and "\\boxed" not in answer:
        answer = answer.rpartition("####")[2]
    return _parse_answer(final_answer(answer)[0])


def _parse_answer(text: str) -> list[Any]:
    """Read text that is all answer: bare LaTeX, or else a short sentence."""
    text = re.sub(r"(?<!\\right)\.$", "", " ".join(without_units(text).split()))
    is_sentence = _DELIMITED.search(text) or (_WORD.search(text) and not set(text) & set("\\^"))
    found = _parse(text) if is_sentence else []
    if found:
        return found
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return _parse(rf"\boxed{{{text}}}") if text else []


def _parse(text: str) -> list[Any]:
    """Parse text with math-verify; return its value, if it can be read, and then its text."""
    import math_verify

    if _HUGE.search(text):
        return []
    try:  # its own handling would print the model's text, unescaped
        return math_verify.parse(text, parsing_timeout=_seconds(), raise_on_error=True)
    except (Exception, math_verify.errors.TimeoutException):
        return []


def _seconds() -> int | None:
    # math-verify's time limit is an alarm signal, which only the main thread may set.
    return 5 if threading.current_thread() is threading.main_thread() else None


def _is_unworked(parsed: list[Any], expected: Any) -> bool:
    """Check whether an answer is arithmetic that is left undone.

    "80 + 66" equals 146, but a model that is paid for it learns only to repeat the question.
    """
    if not getattr(expected, "is_Number", False):
        return False
    text = _POWER_OF_TEN.sub("", str(parsed[-1]).rpartition("=")[2].strip())
    return bool(_OPERATION.search(text) or (expected.is_Integer and _DIVISION.search(text)))


def _leading_zeros(*values: Any) -> int:
    """Count the zeros after the point in the smallest number that is written in `values`."""
    import sympy

    exponents = [0.0]
    for value in values:
        if isinstance(value, sympy.Basic | sympy.MatrixBase):
            numbers = [x for x in value.atoms(sympy.Float, sympy.Rational) if x]
            exponents += [float(sympy.log(abs(x.evalf()))) / math.log(10) for x in numbers]
            powers = [x for x in value.atoms(sympy.Pow) if x.base == 10 and x.exp.is_Integer]
            exponents += [-min(abs(int(x.exp)), 300) for x in powers]
    return max(0, math.ceil(-max(min(exponents), -300) - 1e-9) - 1)
