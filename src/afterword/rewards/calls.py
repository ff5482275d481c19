"""Call one reward on one batch, and check its result. Workers import this too."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real

from afterword.errors import UsageError
from afterword.rewards.reward import Failed, RewardBatch, RewardError
from afterword.user_code.containment import contained
from afterword.user_code.functions import describe


@contextmanager
def calling(name: str) -> Iterator[None]:
    """Turn whatever the reward raises into a UsageError that names it."""
    try:
        with contained():
            yield
    except RewardError:
        raise
    except Exception as error:
        raise UsageError(
            f"The reward {name} raised {describe(error)}. Mend it, or return None for "
            "a completion that it cannot score."
        ) from error


def checked(name: str, result: object, batch: RewardBatch) -> list[float | Failed | None]:
    """Validate a reward's result as one finite number, None or Failed per completion.

    The other keys of a dict go to `batch.logged`.
    """
    expected = len(batch.completions)
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, list | tuple):
        raise UsageError(
            f"The reward {name} returned {result!r:.40}; it must return a list of {expected} "
            "numbers, one for each completion."
        )
    if len(result) != expected:
        raise UsageError(
            f"The reward {name} returned {len(result)} scores, and {expected} were expected: "
            "one for each completion."
        )
    scores: list[float | Failed | None] = []
    for index, (value, completion) in enumerate(zip(result, batch.completions, strict=True)):
        if isinstance(value, Mapping) and "score" in value:  # verl's form
            for key in value.keys() - {"score"}:
                batch.logged.setdefault(f"{name}/{key}", [None] * expected)[index] = value[key]
            value = value["score"]
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None or isinstance(value, Failed):
            scores.append(value)
        elif isinstance(value, Real) and math.isfinite(value):
            scores.append(float(value))
        else:
            raise UsageError(
                f"{completion.where}: the reward {name} returned {value!r:.40}. It must return a "
                "finite number, or None for a completion that it cannot score."
            )
    return scores
