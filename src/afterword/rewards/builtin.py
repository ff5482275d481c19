"""The rewards `math`, `exact` and `regex:PATTERN`. They read the model's own text alone."""

import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from functools import partial
from numbers import Real
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from afterword.errors import UsageError
from afterword.rewards.final_answer import final_answer
from afterword.rewards.functions import ground_truth
from afterword.rewards.math_score import math_score
from afterword.rewards.reward import Completion, Reward, RewardBatch

if TYPE_CHECKING:
    from afterword.data.table import Table

Answer = str | bool | int | Decimal


def answer_reward(name: str, table: "Table", answer_column: int | str | None) -> Reward:
    """Build `math` or `exact`, which compare the last reply, less thinking, with the answer."""
    answer_of: Callable[[dict[str, Any]], Any] = ground_truth
    if answer_column is not None or all(ground_truth(row) is None for row in table.rows):
        column = "answer" if answer_column is None else answer_column
        answer_of = methodcaller("get", table.require(column, "answer_column"))
    for index, row in enumerate(table.rows):
        value = answer_of(row)
        if _answer(value) is None:
            raise UsageError(
                f"{table.where(index)} has the answer {value!r:.40}; the reward {name} needs "
                "one text or number there. Fill it in or remove the row; for several answers, "
                "write a reward of your own."
            )
    compare = {"math": _math, "exact": _exact_reply}[name]
    return Reward(name, partial(_compare_all, compare, answer_of), per_completion=True)


def regex_reward(pattern: str) -> Reward:
    """Build the reward that gives 1 if any reply matches the pattern."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise UsageError(f"The reward's pattern {pattern!r} is not valid: {error}.") from None
    return Reward("regex", partial(_search_all, compiled), per_completion=True)


def _search_all(pattern: re.Pattern[str], batch: RewardBatch) -> list[bool]:
    return [any(map(pattern.search, completion.replies)) for completion in batch.completions]


def _compare_all(
    compare: Callable[[Completion, Any], float | None],
    answer_of: Callable[[Any], Any],
    batch: RewardBatch,
) -> list[float | None]:
    return [compare(c, _answer(answer_of(c.row))) for c in batch.completions]


def _answer(value: object) -> Answer | None:
    """Read a cell as one answer; return None if it is missing, or holds several."""
    if hasattr(value, "tolist"):  # NumPy's; a float32 is meant as it prints
        value = Decimal(str(value)) if isinstance(value.tolist(), float) else value.tolist()
    if isinstance(value, list | tuple):
        return _answer(value[0]) if len(value) == 1 else None
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        return number if number.is_finite() else None
    if isinstance(value, int):
        return value
    return str(value).strip() or None if isinstance(value, str | Real) else None


def _exact_reply(completion: Completion, answer: Answer) -> float:
    """Score the last reply. One that was cut off after its thinking may have had more to say.

    Where the answer alone fills the token limit, as a one-token choice does, no reply can end.
    """
    if completion.is_cut_off and completion.answers[-1] != completion.replies[-1]:
        return 0.0
    return _exact(completion.answers[-1], answer)


def _exact(reply: str, answer: Answer) -> float:
    """Score 1 if the reply equals the answer.

    A cell that is not text has lost its spelling, so each usual one counts.
    """
    reply = reply.strip()
    if isinstance(answer, bool):
        return float(reply.lower() == str(answer).lower())
    if isinstance(answer, Decimal):
        try:
            return float("_" not in reply and Decimal(reply) == answer)
        except InvalidOperation:
            return 0.0
    return float(reply == str(answer))


def _math(completion: Completion, answer: Answer) -> float | None:
    reply, is_cut_off = completion.answers[-1], completion.is_cut_off
    if isinstance(answer, bool):
        if is_cut_off and final_answer(reply, finished_only=True) != (final_answer(reply)[0], True):
            return 0.0
        return _exact(re.sub(r"\\text\w*|[{}]", "", final_answer(reply)[0]), answer)
    if isinstance(answer, Decimal):  # as one would write it: 4 and 0.00003, not 4.0 and 3e-05
        answer = str(int(answer)) if answer == answer.to_integral_value() else f"{answer:f}"
    return math_score(reply, str(answer), is_cut_off)
