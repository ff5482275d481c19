"""The reward `code`: 1 if the reply's program passes all of its row's tests."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from afterword.errors import UsageError
from afterword.rewards.code.layouts import Asserts, Calls, Streams, Tests, tests_of
from afterword.rewards.code.programs import defines, program_of
from afterword.rewards.code.running import Runner, most_at_once, require_sandbox
from afterword.rewards.reward import Completion, Reward, RewardBatch

if TYPE_CHECKING:
    from afterword.data.table import Table

_Attempt = tuple[tuple[str, ...], Asserts | Streams]  # a program's sources, and its tests


def code_reward(table: "Table", seconds: float) -> Reward:
    """Build the reward, after checking every row's tests and that a sandbox works."""
    for index, row in enumerate(table.rows):
        try:
            tests_of(row)
        except ValueError as error:
            raise UsageError(
                f"{table.where(index)}: the reward code cannot use its tests, as {error}. Give "
                "asserts, a `check` function with an entry_point, or inputs and outputs."
            ) from None
    require_sandbox()
    score = partial(_score, seconds)
    return Reward("code", score, per_completion=True, is_local=True, may_wait=True)


def _score(seconds: float, batch: RewardBatch) -> list[float]:
    rows = {id(completion.row): completion.row for completion in batch.completions}
    tests = {key: tests_of(row) for key, row in rows.items()}
    attempts = [_attempt(x, tests[id(x.row)]) for x in batch.completions]
    distinct = list(dict.fromkeys(attempts))  # a group often repeats itself
    runner, pool = Runner(seconds), ThreadPoolExecutor(most_at_once())
    try:
        failures = dict(zip(distinct, pool.map(partial(_run, runner), distinct), strict=True))
    finally:
        runner.stop()
        pool.shutdown(cancel_futures=True)
    batch.logged["code"] = [failures[attempt] or None for attempt in attempts]
    return [float(not failures[attempt]) for attempt in attempts]


def _attempt(completion: Completion, tests: Tests) -> _Attempt:
    names: tuple[str, ...] = ()
    if not isinstance(tests, Streams):
        names = tests.names if isinstance(tests, Asserts) else (tests.name, "Solution")
    sources = tuple(program_of(completion.answers[-1], completion.row["prompt"], names))
    if isinstance(tests, Calls):
        return sources, tests.as_asserts(any(defines(x, "Solution") for x in sources))
    return sources, tests


def _run(runner: Runner, attempt: _Attempt) -> str:
    """Return why a program failed its tests, or "" if it passed."""
    sources, tests = attempt
    if isinstance(tests, Asserts):
        # A program's message may hold what UTF-8 cannot.
        return runner.asserts(sources, tests).encode(errors="replace").decode()
    for number, (text, expected) in enumerate(tests.cases, 1):
        output = runner.script("\n".join(sources), text)
        if output.failure:
            return f"test {number}: {output.failure}"
        if _words(output.stdout) != _words(expected):
            return f"test {number} printed {output.stdout[:100]!r}, and not {expected[:100]!r}"
    return ""


def _words(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().split("\n")]
