"""The reward `judge:RUBRIC_FILE`: a model behind an OpenAI-compatible URL gives the score."""

import asyncio
import json
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from afterword._support.secrets import hide, hide_within, masked, without_known
from afterword._support.terminal import one_line
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rewards.judge_client import api_key, judge_client
from afterword.rewards.reward import Failed, Reward, RewardBatch, RewardError
from afterword.rewards.rubric import Rubric, read_verdict
from afterword.settings.judge import KEY_VARIABLE
from afterword.settings.reward import RewardSettings

if TYPE_CHECKING:
    from openai import AsyncOpenAI

log = logging.getLogger(__name__)

RETRIES = 4
_KEPT_CHARACTERS = 2000  # of a reply's end, for the samples log
_TEXT_PARTS = ("text", "output_text")
_READ_CHARACTERS = 10_000  # of an error's text, in which keys are masked before it is cut


class JudgeResult(NamedTuple):
    """The outcome of one request: a score, or why there is none."""

    score: float | None
    text: str  # the judge's reply, or the server's error
    fault: str = ""  # a key of _FAULTS


_FAULTS = {
    "failed": "the judge's server did not answer",
    "cut off": "the judge's reply was cut off (raise max_tokens in judge_kwargs)",
    "unreadable": "the judge's reply has no score that can be read",
    "off scale": "the judge's score is outside the rubric's scale, which is 0 to 1 unless the "
    'rubric states another, such as "from 0 to 10"',
}


def judge_reward(file: Path, table: Table, settings: RewardSettings) -> Reward:
    """Build the reward, having checked all that can be checked without a request."""
    rubric = Rubric(file, table)
    if settings.judge.judge_url is None or settings.judge.judge_model is None:
        raise UsageError(
            f"The reward judge:{file} needs --judge-url, the base URL of an OpenAI-compatible API, "
            "and --judge-model, the judge's name there. `afterword serve` gives such a URL."
        )
    if not find_spec("openai"):
        raise UsageError("A judge needs a client: pip install 'afterword[agents]'.")
    judge = Judge(rubric, settings.judge.judge_url, settings, note=f"verdict/{file.stem}")
    return Reward(
        "judge",
        judge,
        per_completion=True,
        is_async=True,
        is_local=True,
        may_wait=True,
        is_blind=True,
    )


class Judge:
    """Asks for a batch's verdicts in parallel. It fails on a completion without one."""

    def __init__(self, rubric: Rubric, url: str, settings: RewardSettings, note: str) -> None:
        self.rubric, self.url, self.settings, self.note = rubric, url, settings, note
        self._key = api_key(url)
        hide(self._key)
        hide_within(settings.judge.judge_kwargs)
        fields = {"temperature": 0} | settings.judge.judge_kwargs
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._has_answered = False
        self._warned: set[str] = set()

    async def __call__(self, batch: RewardBatch) -> list[float | Failed]:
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
                    "Some completions are left out, as %s. The first, for %s: %s",
                    _FAULTS[verdict.fault],
                    completion.where,
                    one_line(repr(verdict.text[-300:]), 320),
                )
        batch.logged[self.note] = [verdict.text[-_KEPT_CHARACTERS:] for verdict in verdicts]
        return [Failed(_FAULTS[x.fault]) if x.score is None else x.score for x in verdicts]

    async def _ask_all(self, chats: list[str]) -> dict[str, JudgeResult]:
        # So that a request that hangs on every attempt still ends within the batch's limit.
        seconds = self.settings.reward_timeout / (RETRIES + 2)
        client = judge_client(self.url, self._key, seconds, RETRIES)
        verdicts, waiting = {}, iter(chats)

        async def work() -> None:
            for chat in waiting:
                verdicts[chat] = await self._ask(client, chat)

        try:
            async with client, asyncio.TaskGroup() as tasks:
                for _ in range(min(self.settings.judge.judge_concurrency, len(chats))):
                    tasks.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return verdicts

    async def _ask(self, client: "AsyncOpenAI", chat: str) -> JudgeResult:
        """Ask for one verdict. A fault that would meet every request ends the run."""
        import openai

        fields = self._fields
        try:
            response = await client.chat.completions.with_raw_response.create(
                model=str(self.settings.judge.judge_model),
                messages=json.loads(chat),
                extra_body=fields,
            )
        except openai.APITimeoutError:
            return JudgeResult(None, "It timed out. Raise reward_timeout.", "failed")
        except openai.APIConnectionError:
            raise self._error("cannot be reached. Start it, or correct judge_url.") from None
        except openai.APIStatusError as error:
            status, body = error.status_code, error.response.text
            is_our_choice = "temperature" in fields.keys() - self.settings.judge.judge_kwargs.keys()
            if is_our_choice and status in (400, 422) and "temperature" in body.lower():
                self._drop_temperature()
                return await self._ask(client, chat)
            return self._refusal(status, body)
        return self._verdict(response.http_response.text)

    def _drop_temperature(self) -> None:
        """Leave the temperature to the server, as reasoning models demand."""
        if "temperature" in self._fields:
            log.info("The judge's server refuses a temperature of 0, so it uses its own.")
            self._fields = {k: x for k, x in self._fields.items() if k != "temperature"}

    def _refusal(self, status: int, body: str) -> JudgeResult:
        if status in (401, 403):  # the body is left out, as it may show part of the key
            raise self._error(f"refused the key (status {status}). Set {KEY_VARIABLE}.")
        text = f"status {status}, {_excerpt(body)}"
        if status < 400:
            raise self._error("redirects, which is not followed. Give the new URL as judge_url.")
        if status in (404, 405):
            raise self._error(f"gave {text}. Check judge_model, and judge_url's end, often /v1.")
        return JudgeResult(None, text, "failed")

    def _verdict(self, body: str) -> JudgeResult:
        try:
            choice = json.loads(body)["choices"][0]
            reply = choice["message"].get("content") or ""
            if isinstance(reply, list):  # of parts, among which may be its thinking
                reply = "".join(part["text"] for part in reply if part["type"] in _TEXT_PARTS)
            score = read_verdict(reply, self.rubric.scale)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return JudgeResult(None, f"not a chat completion, {_excerpt(body)}", "failed")
        reply = without_known(reply)
        if choice.get("finish_reason") == "length":  # "Score: 1" may be the start of "Score: 10"
            return JudgeResult(None, reply, "cut off")
        if score is None:
            return JudgeResult(None, reply, "unreadable")
        if not self.rubric.scale.holds(score):
            return JudgeResult(None, reply, "off scale")
        return JudgeResult(score, reply)

    def _error(self, text: str) -> RewardError:
        parts = urlsplit(self.url)  # its path may hold a key
        return RewardError(f"The judge at {parts.scheme}://{parts.netloc} {text}")


def _excerpt(body: str) -> str:
    """Return the start of a server's error, which may repeat the request, without its keys."""
    return masked(body[:_READ_CHARACTERS])[:300]
