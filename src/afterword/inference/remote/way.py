"""Play a row against a server: one reply, or with tools as many as it takes."""

import json
import zlib
from collections.abc import Generator
from typing import Any

from afterword._support.json_types import JsonObject
from afterword.chat.messages import REASONING_KEYS, Chat, Message, normalised
from afterword.chat.pictures.parts import is_marked
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.inference.remote.client import ServerClient, ServerReply
from afterword.inference.settings import EvalSettings
from afterword.rollouts.episodes.calls import Waiting
from afterword.rollouts.episodes.tool_caller import ToolCaller
from afterword.rollouts.episodes.tools import functions_of, schema_of
from afterword.rollouts.episodes.way import Play, Rollout
from afterword.trajectory import Finish, Trajectory, Turn

UNKNOWN_ID = -1  # stands for each token of a reply: a server tells only how many there were


class ServerWay(ToolCaller):
    """The server writes each prompt from its messages, and parses the calls in each reply."""

    def __init__(self, settings: EvalSettings, table: PromptTable, client: ServerClient) -> None:
        super().__init__(settings.episodes.env_timeout)
        self.at_once = settings.remote.concurrency
        self._settings, self._table, self._client = settings, table, client
        self._functions = functions_of(settings)
        self._tools = list(map(schema_of, self._functions.values()))
        for index, content in enumerate(table.contents):
            self._check(content, table.where(index))

    def play(self, rollout: Rollout) -> Play:
        if self._functions:
            return (yield from self._with_tools(rollout))
        reply = yield from self._reply(rollout, [], turn=0)
        if reply.calls:
            raise UsageError(
                f"The server parsed the reply to {rollout.request.name} as a tool call, so its "
                "text is lost. Give --tools, or remove the data's column 'tools'."
            )
        return self._trajectory(rollout, [reply])

    def fields(self, row: int, added: list[Message], seed: int) -> JsonObject:
        """Write the request for a row's prompt, followed by the messages of its episode so far."""
        content, sampling = self._table.contents[row], self._settings.sampling
        fields: JsonObject = {
            "model": self._settings.policy.model,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p or 1.0,
            "seed": seed,
        }
        if isinstance(content, str):
            return fields | {"prompt": content}
        tools = content.arguments.get("tools") or self._tools
        if any(is_marked(message.get("content")) for message in added):
            raise UsageError("A tool gave a picture, and a server is sent only text. Omit --url.")
        messages = [_as_sent(message) for message in [*content.messages, *added]]
        return fields | {"messages": messages} | ({"tools": tools} if tools else {})

    def _with_tools(self, rollout: Rollout) -> Play:
        replies: list[ServerReply] = []
        messages: list[Message] = []
        failures, most = 0, self._settings.episodes.max_turns
        for turn in range(most):
            reply = yield from self._reply(rollout, messages, turn)
            message, error = _message(reply)
            replies.append(reply)
            messages.append(message)
            failures += bool(error)
            is_done = not (error or "tool_calls" in message)
            if is_done or turn + 1 == most:
                break
            results, failed_calls = yield from self._results(message, error, self._functions)
            if error:  # a server takes a tool's message only after a call
                results = [result | {"role": "user"} for result in results]
            messages += results
            failures += failed_calls
        whole = self._trajectory(rollout, replies)
        whole.messages, whole.tools = messages, self._tools
        calls = sum(len(reply.calls) for reply in replies if not reply.is_cut_off)
        whole.notes = {"turns": len(replies), "forks": 0}
        whole.notes |= {"tool_calls": calls, "tool_failures": failures}
        if not is_done:
            whole.finish = "length"
            whole.notes["tool_calls_not_run"] = len(message.get("tool_calls", ()))
        return whole

    def _reply(
        self, rollout: Rollout, added: list[Message], turn: int
    ) -> Generator[Waiting, Any, ServerReply]:
        seed = zlib.crc32(repr((rollout.request.seed, turn)).encode()) >> 1  # fits an int32
        fields, sampling = self.fields(rollout.row, added, seed), rollout.sampling
        future = self._client.ask(fields, rollout.request.name)
        reply: ServerReply = yield Waiting(future, result=future.result)
        # Stops are not sent, since a server leaves out the one that it meets, and rewards see it.
        ends = [reply.content.find(x) + len(x) for x in sampling.stop if x in reply.content]
        return (
            reply._replace(content=reply.content[: min(ends)], is_cut_off=False) if ends else reply
        )

    def _trajectory(self, rollout: Rollout, replies: list[ServerReply]) -> Trajectory:
        turns, count = [], 0
        for reply in replies:
            start, count = count, count + reply.tokens
            finish: Finish = "length" if reply.is_cut_off else "eos"
            turns.append(Turn(0, start, count, self._text(reply), finish))
        return Trajectory(
            prompt_ids=(),
            response_ids=(UNKNOWN_ID,) * count,
            finish=turns[-1].finish,
            prompt=self._table.rows[rollout.row]["prompt"],
            completion=turns[-1].text,
            turns=tuple(turns) if self._functions else (),
        )

    def _text(self, reply: ServerReply) -> str:
        """Return a reply as rewards read it, with its thinking between tags."""
        tags = self._settings.thinking.think_tags
        if reply.reasoning:
            opener, closer = tags[0]
            thinking = f"{opener}\n{reply.reasoning.strip()}"
            is_open = reply.is_cut_off and not reply.content
            return thinking if is_open else f"{thinking}\n{closer}\n\n{reply.content.lstrip()}"
        for opener, closer in tags:
            if closer in reply.content and opener not in reply.content:  # the prompt opened it
                return f"{opener}\n{reply.content}"
        return reply.content

    def _check(self, content: str | Chat, where: str) -> None:
        if isinstance(content, str):
            if self._functions:
                raise UsageError(f"{where} is plain text, so tools need --chat.")
        elif content.arguments.keys() - {"tools"}:
            raise UsageError(
                f"{where} has chat_template_kwargs, which OpenAI's API cannot pass to a template. "
                "Remove the column, and set them in the server."
            )
        elif content.messages[-1]["role"] == "assistant":
            raise UsageError(
                f"{where} ends with the start of a reply, which OpenAI's API does not continue. "
                "Remove that message."
            )


def _message(reply: ServerReply) -> tuple[Message, str]:
    """Return a reply as a normalised message, and why its calls cannot be made, if they cannot."""
    message = {"role": "assistant", "content": reply.content, "reasoning": reply.reasoning}
    calls = [] if reply.is_cut_off else reply.calls
    try:
        return normalised([message | {"tool_calls": calls}], "The reply")[0], ""
    except UsageError as error:
        return normalised([message], "The reply")[0], str(error)


def _as_sent(message: Message) -> Message:
    """Write a normalised message as OpenAI's API takes it."""
    sent = {key: x for key, x in message.items() if key not in (*REASONING_KEYS, "weight")}
    if message.get("reasoning"):  # servers differ in the name that they read
        sent |= dict.fromkeys(("reasoning", "reasoning_content"), message["reasoning"])
    if "tool_calls" in message:
        sent["tool_calls"] = [_call_as_sent(call) for call in message["tool_calls"]]
    return sent


def _call_as_sent(call: JsonObject) -> JsonObject:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
