"""Play episodes in which the model calls a user's functions, until it replies with no call."""

import inspect
import json
import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from afterword._support.secrets import without_known
from afterword.chat.builder import TurnBuilder, TurnReply
from afterword.chat.codec import Codec
from afterword.chat.messages import Chat, Message
from afterword.chat.renderer import Renderer
from afterword.chat.sizes import SizeLimit
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.rollouts.episodes.calls import Caller, Failure, UserCall
from afterword.rollouts.episodes.failures import warn_of_failures
from afterword.rollouts.episodes.pacing import Play, at_own_pace
from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.settings.online import TaskSettings
from afterword.trajectory import Trajectory
from afterword.user_code.containment import Escaped, copied
from afterword.user_code.functions import load_function, name_of

log = logging.getLogger(__name__)

Functions = dict[str, Callable[..., Any]]


def template_arguments(settings: TaskSettings) -> dict[str, Any]:
    """Return the settings' arguments for the chat template, with the schemas of any tools."""
    schemas = list(map(_schema, _functions(settings).values()))
    return (settings.inputs.chat_template_kwargs or {}) | ({"tools": schemas} if schemas else {})


@dataclass
class Tools:
    """The rollouts of a table's chats with some functions to call."""

    functions: Functions
    chats: list[Chat]
    renderer: Renderer
    max_turns: int
    max_tokens: int  # in one context
    seconds: float  # for one call

    def __post_init__(self) -> None:
        self._size_limit = SizeLimit(self.renderer.codec, self.max_tokens)
        self._late: set[str] = set()  # the tools that have been named for timing out

    @classmethod
    def of(cls, settings: TaskSettings, table: PromptTable, codec: Codec) -> "Tools | None":
        """Build from the settings; return None if they name no tools."""
        if not settings.episodes.tools:
            return None
        arguments, chats = template_arguments(settings), []
        for index, chat in enumerate(table.contents):
            if isinstance(chat, str):
                raise UsageError(f"{table.where(index)} is plain text, so tools need --chat.")
            chats.append(replace(chat, arguments=arguments | chat.arguments))
        renderer = Renderer(codec)
        renderer.parser.check()
        tokens = codec.context_limit(settings.episodes.max_episode_tokens)
        functions = _functions(settings)
        return cls(
            functions,
            chats,
            renderer,
            settings.episodes.max_turns,
            tokens,
            settings.episodes.env_timeout,
        )

    def play(
        self,
        sampler: Sampler,
        sampling: SamplingParams,
        requests: Sequence[SampleRequest],
        indices: Sequence[int],
    ) -> list[Trajectory]:
        """Play an episode for each request and table row."""
        plays = [
            self._play(request, self.chats[index], sampling)
            for request, index in zip(requests, indices, strict=True)
        ]
        caller = Caller("The tool", self.seconds)
        with sampler.serving():
            trajectories = at_own_pace(plays, caller, sampler, sampling, closers={})
        warn_of_failures(trajectories, requests)
        return trajectories

    def _play(self, request: SampleRequest, chat: Chat, sampling: SamplingParams) -> Play:
        builder, failures, is_done, failure = TurnBuilder(self.renderer), 0, False, ""
        not_run = 0  # calls of the last reply
        context = replace(builder.context(chat), ids=request.prompt_ids)  # which may have been cut
        for turn in range(self.max_turns):
            if len(context.ids) + sampling.max_new_tokens > self.max_tokens:
                failure = "" if turn else "its prompt leaves no room within max_episode_tokens"
                break
            sample = yield request.later(context.ids, turn)
            reply = builder.add(context, sample)
            is_done = not (reply.error or "tool_calls" in reply.message)
            if is_done or turn + 1 == self.max_turns:
                not_run = len(reply.message.get("tool_calls", ()))
                break
            results, failed = yield from self._results(reply)
            failures += failed
            if any(self._is_too_long(result) for result in results):
                break
            chat = replace(chat, messages=[*chat.messages, reply.message, *results])
            try:
                context = builder.context(chat)
            except UsageError as error:
                failure = str(error)
                break
        whole = builder.trajectory()
        whole.notes["tool_failures"] += failures
        whole.notes |= {"tool_calls_not_run": not_run} if not_run else {}
        whole.notes |= {"failure": failure} if failure else {}
        return whole if is_done else replace(whole, finish="length")

    def _results(self, reply: TurnReply) -> Generator[UserCall, Any, tuple[list[Message], int]]:
        """Make a reply's calls in turn; return a tool message for each, and how many failed."""
        if reply.error:
            return [{"role": "tool", "content": f"Error: the call is malformed: {reply.error}"}], 0
        messages, failed = [], 0
        for call in reply.message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            result = yield self._call(name, copied(arguments))
            if isinstance(result, Failure):
                if result.error is None:
                    self._warn_of_timeout(name)
                result, failed = _as_text(f"Error: {_cause(result)}"), failed + 1
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
            )
        return messages, failed

    def _call(self, name: str, arguments: dict[str, Any]) -> UserCall:
        def refuse() -> None:
            raise LookupError(f"no tool is named {name}. Use {', '.join(self.functions)}.")

        function = partial(self.functions[name], **arguments) if name in self.functions else refuse
        return UserCall(function, _as_text, "" if inspect.iscoroutinefunction(function) else name)

    def _is_too_long(self, result: Message) -> bool:
        name = result.get("name")  # none, for a malformed call
        return bool(name) and self._size_limit.refuses(f"The tool {name}", result["content"])

    def _warn_of_timeout(self, name: str) -> None:
        if name not in self._late:
            self._late.add(name)
            log.warning(
                "The tool %s timed out after %g seconds (env_timeout). The model is told so, and "
                "tools/failed counts such calls.",
                name,
                self.seconds,
            )


def _functions(settings: TaskSettings) -> Functions:
    functions: Functions = {}
    for source in settings.episodes.tools:
        function = load_function(source, "tool")
        if (name := name_of(function)) in functions:
            raise UsageError(f"Two tools are named {name}. Rename one.")
        functions[name] = function
    return functions


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        if not inspect.isroutine(function):
            raise TypeError("it is not a function or a method")
        return get_json_schema(function)
    except Exception as error:
        raise UsageError(
            f"The tool {name_of(function)} needs type hints, and a docstring that describes each "
            f"argument under 'Args:'. ({error})"
        ) from None


def _as_text(result: Any) -> str:
    """Write a result for the model: dicts and lists as JSON, and nothing that UTF-8 lacks."""
    if isinstance(result, dict | list):
        result = json.dumps(result, ensure_ascii=False, default=str)
    return str(result).encode(errors="replace").decode()


def _cause(failure: Failure) -> str:
    """Describe a failure without the paths and settings that a warning would name."""
    error = failure.error.__cause__ if isinstance(failure.error, Escaped) else failure.error
    if error is None:
        return "the tool timed out."
    return without_known(f"{type(error).__name__}: {error}")  # as in the URL of a failed request
