"""Turn the calls that one rollout makes of the model into one trajectory, with the sampled ids.

Rendering a history again would change its ids. So a call whose messages go on from an earlier call
and its reply reuses that call's ids, and only the new messages are rendered.
"""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from operator import eq
from typing import Any

from afterword.chat.codec import Ids
from afterword.chat.joining import joined
from afterword.chat.messages import Chat, Message, tool_name
from afterword.chat.renderer import Renderer
from afterword.chat.sizes import exceeds
from afterword.chat.stops import find_stop
from afterword.chat.template import MARK, marked_call
from afterword.chat.tool_calls import Parsed
from afterword.errors import UsageError
from afterword.trajectory import Trajectory


class TooLong(UsageError):
    """A chat that has many more tokens than its context may hold."""


@dataclass(frozen=True, eq=False)
class TurnContext:
    """What the model reads for one call."""

    chat: Chat
    ids: Ids
    text: str
    opener: str = ""  # the start of a required tool call, with which `ids` end
    parent: "TurnReply | None" = None  # the reply whose ids it goes on from
    required_tool: str | None = None  # its name, or "" for any

    @property
    def tools(self) -> list[Any]:
        """The tools that the reply may call."""
        tools = self.chat.arguments.get("tools") or []
        return [x for x in tools if not self.required_tool or tool_name(x) == self.required_tool]


@dataclass(frozen=True, eq=False)
class TurnReply:
    """What the model answered to one call."""

    context: TurnContext
    sample: Trajectory
    message: Message  # normalised: a call has an `id`, and its arguments are a dict
    error: str  # why a tool call could not be parsed; the message then has it as text


class TurnBuilder:
    """The calls of one rollout. Any thread may use it."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._replies: list[TurnReply] = []
        self._lock = threading.Lock()

    def context(
        self, chat: Chat, required_tool: str | None = None, max_tokens: int | None = None
    ) -> TurnContext:
        """Encode a call's normalised chat. Raises `UsageError` if the template refuses it.

        With `required_tool`, the reply is made to begin a call of that tool, or of any if it is "".
        A text that is far over `max_tokens` raises `TooLong`, and is never encoded whole.
        """
        renderer, parent = self.renderer, self._parent(chat)
        if chat.arguments.get("tools"):
            renderer.parser.check()
        context = self._continued(parent, chat, max_tokens) if parent else None
        if context is None:
            text = renderer.prompt(chat)
            self._check_length(text, max_tokens)
            context = TurnContext(chat, renderer.encode([text])[0], text)
        if required_tool is None:
            return context
        opener, after_name = renderer.parser.opener(chat, renderer.prompt(chat))
        opener += required_tool + after_name if required_tool else ""
        (ids,) = renderer.codec.encode_after([(context.text, opener)])
        return replace(context, ids=context.ids + ids, opener=opener, required_tool=required_tool)

    def name_ids(self, context: TurnContext) -> list[Ids]:
        """Encode each tool's name, as it would follow the opening of a required call."""
        renderer = self.renderer
        opener, after_name = renderer.parser.opener(context.chat, renderer.prompt(context.chat))
        names = [(opener, tool_name(tool) + after_name) for tool in context.tools]
        return list(renderer.codec.encode_after(names))

    def add(self, context: TurnContext, sample: Trajectory, stop: Sequence[str] = ()) -> TurnReply:
        """Keep what was sampled from `context.ids`, and parse it, up to any `stop` string."""
        codec, text = self.renderer.codec, sample.completion
        stopped = self.find_stop(context, text, stop)
        if stopped:
            sample = replace(sample, completion=text[: stopped[1]], finish="eos")
            message, error = self.parse(context, text[: stopped[0]])
            # The stop string may be the tag that closes a call.
            if error and "tool_calls" in (whole := self.parse(context, sample.completion)).message:
                message, error = whole
        else:
            eos = [token for token in sample.response_ids[-1:] if token in codec.eos_ids]
            message, error = self.parse(context, text, codec.decode(eos))
        if sample.finish == "length":
            error = ""  # what the token limit cut off is no call, not even a malformed one
        for place, call in enumerate(message.get("tool_calls", ())):
            # Nine letters and digits, as Mistral's template demands, and the same in every run.
            source = repr((context.ids, sample.response_ids, place))
            call["id"] = hashlib.sha256(source.encode()).hexdigest()[:9]
        reply = TurnReply(context, sample, message, error)
        with self._lock:
            self._replies.append(reply)
        return reply

    def parse(self, context: TurnContext, completion: str, eos: str = "") -> Parsed:
        """Parse text that was sampled from a context, without keeping it."""
        text = context.opener + completion
        return self.renderer.parser.parse(text, context.text, context.tools, eos)

    def find_stop(
        self, context: TurnContext, completion: str, stop: Sequence[str]
    ) -> tuple[int, int] | None:
        """Return where the first stop string after the thinking starts and ends, if one does."""
        return find_stop(self.renderer.replies, context.text, context.opener, completion, stop)

    def trajectory(self) -> Trajectory:
        """Join the replies so far, with no reward. With none, it has no tokens and no turns.

        Its `prompt` is the first call's chat, and its `completion` the last reply. Its `messages`
        are the chat that ends with that reply, from where it departs from the prompt.
        """
        with self._lock:
            replies = list(self._replies)
        if not replies:
            notes = dict.fromkeys(["turns", "forks", "tool_calls", "tool_failures"], 0)
            return Trajectory(prompt_ids=(), response_ids=(), notes=notes)
        last, whole = replies[-1], joined([reply.sample for reply in replies])
        calls = sum(len(x.message.get("tool_calls", ())) + bool(x.error) for x in replies)
        counts = {"forks": len(whole.earlier), "tool_calls": calls}
        counts["tool_failures"] = sum(bool(reply.error) for reply in replies)
        prompt, chat = replies[0].context.chat.messages, [*last.context.chat.messages, last.message]
        shared = len(list(takewhile(bool, map(eq, prompt, chat[:-1]))))
        return replace(
            whole,
            prompt=prompt,
            completion=last.context.opener + last.sample.completion,
            messages=chat[shared:],
            tools=self.renderer.template.schemas(last.context.chat.arguments.get("tools") or []),
            notes=whole.notes | counts,
        )

    def _parent(self, chat: Chat) -> TurnReply | None:
        """Find the longest call that, with its reply, begins this chat."""
        with self._lock:
            replies = list(self._replies)
        continued = {reply.context.parent for reply in replies}
        # Of equal replies, one that nothing has gone on from can still grow its `Row`.
        replies.sort(key=lambda x: (-len(x.context.chat.messages), x in continued))
        asked = list(map(_meaning, chat.messages))
        for reply in replies:
            own = [*reply.context.chat.messages, reply.message]
            is_alike = len(own) < len(asked) and reply.context.chat.arguments == chat.arguments
            if is_alike and all(_meaning(x) == y for x, y in zip(own, asked, strict=False)):
                return reply
        return None

    def _check_length(self, text: str, max_tokens: int | None) -> None:
        # It is counted in pieces, which have a few more tokens than their whole.
        if max_tokens and exceeds(self.renderer.codec, text, int(1.1 * max_tokens)):
            raise TooLong(f"The messages have over {max_tokens:,} tokens.")

    def _continued(
        self, parent: TurnReply, chat: Chat, max_tokens: int | None
    ) -> TurnContext | None:
        """Add the new messages to a reply's ids; return None if the template forbids that."""
        renderer, sample = self.renderer, parent.sample
        messages, thoughts = _with_stubs(chat.messages), []
        reply: TurnReply | None = parent
        while reply:
            if thought := reply.message.get("thinking"):
                place = len(reply.context.chat.messages)
                messages[place] = messages[place] | reply.message
                thoughts.append(thought)
            reply = reply.context.parent
        if thoughts:
            whole = renderer.prompt(replace(chat, messages=messages))
            if not all(thought in whole for thought in thoughts):
                return None  # it drops earlier thinking, so a deployed model would not see it

        place = len(parent.context.chat.messages)
        *others, last = messages[place].get("tool_calls") or [None]
        messages[place] = {"role": "assistant", "content": MARK}
        if last:
            marked = last | {"function": last["function"] | {"arguments": {MARK: MARK}}}
            messages[place] = {"role": "assistant", "tool_calls": [*others, marked]}
        has_ended = sample.response_ids[-1] in renderer.codec.eos_ids
        added = renderer.after_mark(replace(chat, messages=messages), bool(last), has_ended)
        self._check_length(added, max_tokens)
        said = parent.context.opener + renderer.codec.decode(sample.response_ids)
        before = parent.context.text + said
        (ids,) = renderer.codec.encode_after([(before, added)])
        ids = parent.context.ids + sample.response_ids + ids
        return TurnContext(chat, ids, before + added, parent=parent)


def _meaning(message: Message) -> tuple[Any, ...]:
    """Reduce a message to what clients leave unchanged when they send it back."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message.get("content", "").strip(), calls


def _with_stubs(messages: list[Message]) -> list[Message]:
    """Give a call to each reply that a tool answers: some templates take no result without one."""
    result = list(messages)
    for place, (message, after) in enumerate(pairwise(messages)):
        if message["role"] == "assistant" and after["role"] == "tool":
            stub = marked_call("tool", after.get("tool_call_id", "a1b2c3d4e"))
            result[place] = stub | message
    return result
