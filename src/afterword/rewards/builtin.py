"""The rewards `math`, `exact` and `regex:PATTERN`."""

import re
import threading
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rewards.functions import ground_truth
from afterword.rewards.reward import Batch, Reward

_MARKED_NUMBER = re.compile(r"####\s*\$?(-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+)?)")
_POWER_OF_TEN = re.compile(r"\s*(\\times|\\cdot)\s*10\^\{?-?\d+\}?\s*$")
_OPERATION = re.compile(r"[\d)}]\s*([-+*^\u00d7\u00f7]|\\times|\\cdot|\\div)\s*[-\d({]")
_DIVISION = re.compile(r"\d\s*/\s*\d|\\d?frac")


def answer_reward(name: str, table: Table, answer_column: int | str | None) -> Reward:
    """Compares each completion, without its thinking, with its row's answer."""
    answer_of: Callable[[dict[str, Any]], Any] = ground_truth
    if answer_column is not None or ground_truth(table.rows[0]) is None:
        column = table.require(
            "answer" if answer_column is None else answer_column, "answer_column"
        )
        answer_of = lambda row: row.get(column)  # noqa: E731
    for index, row in enumerate(table.rows):
        answer = answer_of(row)
        if not isinstance(answer, str | int | float | Decimal) or not str(answer).strip():
            raise UsageError(
                f"{table.where(index)} has the answer {answer!r:.40}; the reward {name} needs "
                "text or a number there."
            )
    compare = {"math": math_score, "exact": exact_score}[name]

    def score(batch: Batch) -> list[float | None]:
        return [compare(c.answer, str(answer_of(c.row))) for c in batch.completions]

    return Reward(name, score)


def regex_reward(pattern: str) -> Reward:
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise UsageError(f"The reward's pattern {pattern!r} is not valid: {error}.") from None
    return Reward("regex", lambda b: [bool(compiled.search(c.text)) for c in b.completions])


def exact_score(completion: str, answer: str) -> float | None:
    return float(completion.strip() == answer.strip())


def math_score(completion: str, answer: str) -> float | None:
    """1 if the final answers are mathematically equal; None if the row's own cannot be read."""
    import math_verify  # slow to import

    # Its time limit is an alarm signal, which only the main thread may set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    answer = answer.rpartition("####")[2].strip()
    is_bare = (
        "$" not in answer and "\\boxed" not in answer and not re.search(r"[a-z] [a-z]", answer)
    )
    expected = math_verify.parse(f"${answer}$" if is_bare else answer, parsing_timeout=seconds)
    if not expected:
        return None
    if "\\boxed" not in completion and (marked := _MARKED_NUMBER.findall(completion)):
        completion = marked[-1]  # whatever the model rambles on about afterwards
    found = math_verify.parse(completion, parsing_timeout=seconds)
    if found and _is_unworked(str(found[-1]), expected[0]):
        return 0.0
    return float(math_verify.verify(expected, found, timeout_seconds=seconds))


def _is_unworked(text: str, expected: Any) -> bool:
    """ "80 + 66" equals 146, but a model that is paid for it learns only to repeat the question."""
    if not getattr(expected, "is_Number", False):
        return False
    text = _POWER_OF_TEN.sub("", text.rpartition("=")[2])
    return bool(_OPERATION.search(text) or (expected.is_Integer and _DIVISION.search(text)))
