"""Play episodes in which the model calls a user's functions, until it replies with no call."""

import inspect
from collections.abc import Callable
from dataclasses import replace

from afterword.chat.builder import TurnBuilder
from afterword.chat.codec import Codec
from afterword.chat.messages import Chat, Json
from afterword.chat.renderer import Renderer
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.rewards.code.running import require_sandbox
from afterword.rewards.code.tool import run_python
from afterword.rollouts.episodes.failures import Failure, failed
from afterword.rollouts.episodes.tool_caller import Functions, ToolCaller
from afterword.rollouts.episodes.way import Limits, Play, Rollout
from afterword.settings.online import TaskSettings
from afterword.user_code.functions import load_function, name_of


def template_arguments(settings: TaskSettings) -> Json:
    """Return the settings' arguments for the chat template, with the schemas of any tools."""
    schemas = list(map(schema_of, functions_of(settings).values()))
    return (settings.inputs.chat_template_kwargs or {}) | ({"tools": schemas} if schemas else {})


class ToolWay(ToolCaller):
    """Between turns, the functions that the reply calls are run."""

    def __init__(self, settings: TaskSettings, table: PromptTable, codec: Codec) -> None:
        super().__init__(settings.episodes.env_timeout)
        self._chats = self._read_chats(settings, table)
        self._renderer = Renderer(codec)
        self._renderer.parser.check()
        self._limits = Limits(settings.episodes, codec)
        self._functions = functions_of(settings)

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
            results, failures = yield from self._results(reply.message, reply.error, functions)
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
