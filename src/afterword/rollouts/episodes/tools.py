"""Play episodes in which the model calls a user's functions, until it replies with no call."""

import inspect
import json
import logging
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

from afterword._support.secrets import without_known
from afterword.chat.builder import TurnBuilder
from afterword.chat.codec import Codec
from afterword.chat.context import TurnReply
from afterword.chat.messages import Chat, Json, Message
from afterword.chat.renderer import Renderer
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.rewards.code.running import require_sandbox
from afterword.rewards.code.tool import run_python
from afterword.rollouts.episodes.calls import UserCall
from afterword.rollouts.episodes.failures import Failure, failed
from afterword.rollouts.episodes.way import Limits, Play, Rollout, Way
from afterword.settings.online import TaskSettings
from afterword.user_code.containment import Escaped, copied
from afterword.user_code.functions import load_function, name_of

log = logging.getLogger(__name__)

Functions = dict[str, Callable[..., object]]


def template_arguments(settings: TaskSettings) -> Json:
    """Return the settings' arguments for the chat template, with the schemas of any tools."""
    schemas = list(map(schema_of, functions_of(settings).values()))
    return (settings.inputs.chat_template_kwargs or {}) | ({"tools": schemas} if schemas else {})


class ToolWay(Way):
    """Between turns, the functions that the reply calls are run."""

    def __init__(self, settings: TaskSettings, table: PromptTable, codec: Codec) -> None:
        self._chats = self._read_chats(settings, table)
        self._renderer = Renderer(codec)
        self._renderer.parser.check()
        self._limits = Limits(settings.episodes, codec)
        self._functions = functions_of(settings)
        self._seconds = settings.episodes.env_timeout
        self._late: set[str] = set()  # the tools that have been named for timing out

    def play(self, rollout: Rollout) -> Play:
        return self._turns(rollout, self._chats[rollout.row], self._functions)

    def _read_chats(self, settings: TaskSettings, table: PromptTable) -> list[Chat]:
        arguments, chats = template_arguments(settings), []
        for index, chat in enumerate(table.contents):
            if isinstance(chat, str):
                raise UsageError(f"{table.where(index)} is plain text, so tools need --chat.")
            chats.append(replace(chat, arguments=arguments | chat.arguments))
        return chats

    def _turns(self, rollout: Rollout, chat: Chat, functions: Functions) -> Play:
        builder, limits = TurnBuilder(self._renderer), self._limits
        context = builder.context(chat)
        if rollout.request.prompt_ids:  # perhaps cut
            context = replace(context, ids=rollout.request.prompt_ids)
        is_done, failure = False, ""
        failed_calls = not_run = 0
        for turn in range(limits.turns):
            if not limits.leave_room(context, rollout):
                failure = "" if turn else "its prompt leaves no room within max_episode_tokens"
                break
            sample = yield rollout.request.later(context.ids, turn)
            reply = builder.add(context, sample)
            is_done = not (reply.error or "tool_calls" in reply.message)
            if is_done or turn + 1 == limits.turns:
                not_run = len(reply.message.get("tool_calls", ()))
                break
            results, failures = yield from self._results(reply, functions)
            failed_calls += failures
            named = (x for x in results if "name" in x)  # a malformed call's result has no name
            if any(limits.refuse(f"The tool {x['name']}", x["content"]) for x in named):
                break
            chat = replace(chat, messages=[*chat.messages, reply.message, *results])
            try:
                context = builder.context(chat)
            except UsageError as error:
                failure = str(error)
                break
        whole = builder.trajectory()
        whole.notes["tool_failures"] += failed_calls
        if not_run:
            whole.notes["tool_calls_not_run"] = not_run
        if not is_done:
            whole.finish = "length"
        return failed(whole, Failure(failure)) if failure else whole

    def _results(
        self, reply: TurnReply, functions: Functions
    ) -> Generator[UserCall, str | Failure, tuple[list[Message], int]]:
        """Make a reply's calls in turn; return a tool message for each, and how many failed."""
        if reply.error:
            return [{"role": "tool", "content": f"Error: the call is malformed: {reply.error}"}], 0
        messages, failures = [], 0
        for call in reply.message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            result = yield self._call(functions, name, copied(arguments))
            if isinstance(result, Failure):
                failures += 1
                result = self._as_text(self._error(name, result))
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
            )
        return messages, failures

    def _call(self, functions: Functions, name: str, arguments: Json) -> UserCall:
        def refuse(**_: object) -> None:
            raise LookupError(f"no tool is named {name}. Use {', '.join(functions)}.")

        function = partial(functions.get(name, refuse), **arguments)
        plain_tool = "" if inspect.iscoroutinefunction(function) else name
        return UserCall("The tool", self._seconds, function, self._as_text, plain_tool)

    def _as_text(self, result: object) -> str:
        """Write a result for the model: dicts and lists as JSON, and nothing that UTF-8 lacks."""
        if isinstance(result, dict | list):
            result = json.dumps(result, ensure_ascii=False, default=str)
        return str(result).encode(errors="replace").decode()

    def _worded(self, error: BaseException | None) -> str:
        """Tell the model of an error, or with None of a timeout."""
        if error is None:
            return "Error: the tool timed out."
        return f"Error: {type(error).__name__}: {error}"

    def _error(self, name: str, failure: Failure) -> str:
        """Describe a failure for the model, without the paths and settings that a warning names."""
        error = failure.error.__cause__ if isinstance(failure.error, Escaped) else failure.error
        if error is None and name not in self._late:
            self._late.add(name)
            log.warning(
                "The tool %s timed out after %g seconds (env_timeout). The model is told so, and "
                "tools/failed counts such calls.",
                name,
                self._seconds,
            )
        return without_known(self._worded(error))  # as in a request's URL


def functions_of(settings: TaskSettings) -> Functions:
    functions: Functions = {}
    for source in settings.episodes.tools:
        function = load_function(source, "tool")
        if function is run_python:  # or only the model would be told
            require_sandbox()
        name = name_of(function)
        if name in functions:
            raise UsageError(f"Two tools are named {name}. Rename one.")
        functions[name] = function
    return functions


def schema_of(function: Callable[..., object]) -> Json:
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
