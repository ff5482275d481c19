"""A question about a run's samples, which the page and `afterword samples` both ask."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from afterword.errors import UsageError

ENDINGS = ("eos", "length", "failed")
LARGEST_NUMBER = 10**15  # of a step or a count; SQLite's integers end soon after
_MOST_CHARACTERS = 1000
_CONDITION = re.compile(
    r"([^<>=!,]+)(<=|>=|!=|==?|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?:[\s,]+|$)"
)


class Condition(NamedTuple):
    """A comparison of one of a sample's numbers, such as `reward < 0.5`."""

    field: str
    operator: str
    value: float


@dataclass(frozen=True)
class Query:
    """Which samples are wanted, and in what order."""

    held_out: bool = False
    step: int | None = None
    task: str = ""
    ending: str = ""
    search: str = ""  # in the prompt, the replies, the notes and the columns, in any case
    where: str = ""  # conditions, such as "math = 0, advantage > 0"
    sort: str = "step"
    descending: bool = False

    def __post_init__(self) -> None:
        if self.ending and self.ending not in ENDINGS:
            raise UsageError(f"The ending {self.ending!r} is not one of {', '.join(ENDINGS)}.")
        if max(len(self.search), len(self.where)) > _MOST_CHARACTERS:
            raise UsageError(f"A search or a filter takes at most {_MOST_CHARACTERS} characters.")

    def conditions(self) -> list[Condition]:
        conditions, rest = [], self.where.strip()
        while rest:
            match = _CONDITION.match(rest)
            if not match:
                raise UsageError(
                    f"Cannot read the filter {rest!r}. Compare a name with a number, as in "
                    "'reward < 0.5, length >= 10'."
                )
            name = match[1].strip().removeprefix("and ")
            conditions.append(Condition(name, match[2], float(match[3])))
            rest = rest[match.end() :]
        return conditions


def whole_number(text: str, name: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) <= LARGEST_NUMBER):
        raise UsageError(f"The {name} must be a whole number from 0, and is {text!r:.40}.")
    return int(text)
