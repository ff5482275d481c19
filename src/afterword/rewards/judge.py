"""The reward `judge:RUBRIC_FILE`: a model behind an OpenAI-compatible URL gives the score."""

import asyncio
import json
import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from afterword._support.terminal import one_line
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rewards.reward import Batch, Reward, RewardError
from afterword.rewards.rubric import Rubric, read_verdict
from afterword.settings.judge import KEY_VARIABLES
from afterword.settings.reward import RewardSettings

log = logging.getLogger(__name__)

RETRIES = 4
_KEPT_CHARACTERS = 2000  # of a reply's end, for the samples log
_SHORTEST_SECRET = 8  # a shorter key is a placeholder, such as EMPTY, and may be a common word


class Verdict(NamedTuple):
    """The outcome of one request: a score, or why there is none."""

    score: float | None
    text: str  # the judge's reply, or the server's error
    fault: str = ""  # "failed", "cut off" or "unreadable"


_WARNINGS = {
    "failed": "The judge's server did not answer for some completions",
    "cut off": "Some of the judge's replies were cut off (raise max_tokens in judge_kwargs)",
    "unreadable": "Some of the judge's replies have no score that can be read",
}


def judge_reward(file: Path, table: Table, settings: RewardSettings) -> Reward:
    """Build the reward, having checked all that can be checked without a request."""
    rubric = Rubric(file, table)
    if settings.judge_url is None or settings.judge_model is None:
        raise UsageError(
            f"The reward judge:{file} needs --judge-url, the base URL of an OpenAI-compatible API, "
            "and --judge-model, the judge's name there. `afterword serve` gives such a URL."
        )
    if not find_spec("openai"):
        raise UsageError("A judge needs a client: pip install 'afterword[agents]'.")
    judge = Judge(rubric, settings, note=f"verdict/{file.stem}")
    return Reward("judge", judge, per_completion=True, is_async=True, is_local=True)


class Judge:
    """Asks for a batch's verdicts in parallel. A completion without one gets None."""

    def __init__(self, rubric: Rubric, settings: RewardSettings, note: str) -> None:
        self.rubric, self.settings, self.note = rubric, settings, note
        self._key = _api_key()
        self._has_answered = False
        self._warned: set[str] = set()

    async def __call__(self, batch: Batch) -> list[float | None]:
        chats = [json.dumps(self.rubric.messages(x)) for x in batch.completions]
        found = await self._ask_all(list(dict.fromkeys(chats)))  # equal ones are asked once
        verdicts = [found[chat] for chat in chats]
        self._has_answered |= any(verdict.fault != "failed" for verdict in verdicts)
        if not self._has_answered:
            raise self._error(f"failed on every request: {one_line(verdicts[0].text, 300)}")
        for verdict, completion in zip(verdicts, batch.completions, strict=True):
            if verdict.fault and verdict.fault not in self._warned:
                self._warned.add(verdict.fault)
                log.warning(
                    "%s, so it abstains on those. The first, for %s: %s",
                    _WARNINGS[verdict.fault],
                    completion.where,
                    one_line(repr(verdict.text[-300:]), 320),
                )
        batch.logged[self.note] = [verdict.text[-_KEPT_CHARACTERS:] for verdict in verdicts]
        return [verdict.score for verdict in verdicts]

    async def _ask_all(self, chats: list[str]) -> dict[str, Verdict]:
        import openai  # slow to import

        client = openai.AsyncOpenAI(
            base_url=self.settings.judge_url,
            api_key=self._key or "none",  # the client insists on one
            max_retries=RETRIES,
            # So that a request that hangs on every attempt still ends within the batch's limit.
            timeout=self.settings.reward_timeout / (RETRIES + 2),
            # A redirect would take the data to a host that the user did not name.
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        verdicts, waiting = {}, iter(chats)

        async def work() -> None:
            for chat in waiting:
                verdicts[chat] = await self._ask(client, json.loads(chat))

        try:
            async with client, asyncio.TaskGroup() as tasks:
                for _ in range(min(self.settings.judge_concurrency, len(chats))):
                    tasks.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return verdicts

    async def _ask(self, client: Any, messages: list[dict[str, str]]) -> Verdict:
        """Ask for one verdict. A fault that would meet every request ends the run."""
        import openai

        try:
            response = await client.chat.completions.with_raw_response.create(
                model=self.settings.judge_model,
                messages=messages,
                extra_body={"temperature": 0} | self.settings.judge_kwargs,
            )
        except openai.APITimeoutError:
            return Verdict(None, "It timed out. Raise reward_timeout.", "failed")
        except openai.APIConnectionError:
            raise self._error("cannot be reached. Start it, or correct judge_url.") from None
        except openai.APIStatusError as error:
            return self._refusal(error.status_code, error.response.text)
        return self._verdict(response.http_response.text)

    def _refusal(self, status: int, body: str) -> Verdict:
        if status in (401, 403):  # the body is left out, as it may show part of the key
            raise self._error(f"refused the key (status {status}). Set {KEY_VARIABLES[0]}.")
        text = f"status {status}, {self._without_key(body)[:300]}"
        if status < 400:
            raise self._error("redirects, which is not followed. Give the new URL as judge_url.")
        if status in (404, 405):
            raise self._error(f"gave {text}. Check judge_model, and judge_url's end, often /v1.")
        return Verdict(None, text, "failed")

    def _verdict(self, body: str) -> Verdict:
        try:
            choice = json.loads(body)["choices"][0]
            reply = choice["message"].get("content") or ""
            score = read_verdict(reply)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return Verdict(
                None, f"not a chat completion, {self._without_key(body)[:300]}", "failed"
            )
        reply = self._without_key(reply)
        if choice.get("finish_reason") == "length":  # "Score: 1" may be the start of "Score: 10"
            return Verdict(None, reply, "cut off")
        return Verdict(score, reply, "unreadable" if score is None else "")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text

    def _error(self, text: str) -> RewardError:
        return RewardError(f"The judge at {self.settings.judge_url} {text}")


def _api_key() -> str:
    """Read the key from the environment. It is no setting, so no config or tracker holds it."""
    for name in KEY_VARIABLES:
        if (key := os.environ.get(name)) is not None:
            if not (key.isascii() and key.strip().isprintable()):  # the client would print it
                raise UsageError(f"{name} has a character that no key has. Set it again.")
            return key.strip()
    return ""
