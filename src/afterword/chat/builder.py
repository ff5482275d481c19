"""Turn the calls that one rollout makes of the model into one trajectory, with the sampled ids.

A caller sends its whole chat each time, so the builder finds the reply that the chat goes on from.
"""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from operator import eq

from afterword.chat.context import TurnContext, TurnReply
from afterword.chat.joining import joined
from afterword.chat.messages import Chat, Message
from afterword.chat.pictures.parts import in_parts
from afterword.chat.renderer import Renderer
from afterword.chat.sizes import exceeds
from afterword.chat.template import marked_call
from afterword.errors import UsageError
from afterword.trajectory import Trajectory


class TooLong(UsageError):
    """A chat that has many more tokens than its context may hold."""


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
            context = TurnContext.afresh(renderer, chat, text)
        return context if required_tool is None else context.requiring(required_tool)

    def add(self, context: TurnContext, sample: Trajectory, stop: Sequence[str] = ()) -> TurnReply:
        """Keep what was sampled from `context.ids`, and parse it, up to any `stop` string."""
        text = sample.completion
        stopped = context.find_stop(text, stop)
        if stopped:
            sample = replace(sample, completion=text[: stopped[1]], finish="eos")
            message, error = context.parse(text[: stopped[0]])
            if error:  # the stop string may be the tag that closes a call
                whole = context.parse(sample.completion)
                if "tool_calls" in whole.message:
                    message, error = whole
        else:
            message, error = context.parse(text, self.renderer.codec.ending(sample.response_ids))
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

    def trajectory(self) -> Trajectory:
        """Join the replies so far, with no reward. With none, it has no tokens and no turns.

        Its `prompt` is the first call's chat, and its `completion` the last reply. Its `messages`
        are the chat that ends with that reply, from where it departs from the prompt.
        """
        with self._lock:
            replies = list(self._replies)
        malformed = sum(bool(reply.error) for reply in replies)
        calls = malformed + sum(len(reply.message.get("tool_calls", ())) for reply in replies)
        notes = {"turns": len(replies), "forks": 0, "tool_calls": calls, "tool_failures": malformed}
        if not replies:
            return Trajectory(prompt_ids=(), response_ids=(), notes=notes)
        last, whole = replies[-1], joined([reply.sample for reply in replies])
        prompt, chat = replies[0].context.chat.messages, [*last.context.chat.messages, last.message]
        shared = len(list(takewhile(bool, map(eq, prompt, chat[:-1]))))
        return replace(
            whole,
            prompt=list(map(in_parts, prompt)),
            completion=last.context.opener + last.sample.completion,
            messages=list(map(in_parts, chat[shared:])),
            tools=self.renderer.template.schemas(last.context.chat.arguments.get("tools") or []),
            notes=notes | {"forks": len(whole.earlier)},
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
            if reply.message.get("thinking"):
                place = len(reply.context.chat.messages)
                messages[place] = messages[place] | reply.message
                thoughts.append(reply.message["thinking"])
            reply = reply.context.parent
        if thoughts:
            whole = renderer.prompt(replace(chat, messages=messages))
            if not all(thought in whole for thought in thoughts):
                return None  # it drops earlier thinking, so a deployed model would not see it

        before = parent.context
        has_ended = sample.response_ids[-1] in renderer.codec.eos_ids
        place = len(before.chat.messages)
        added = renderer.after_reply(replace(chat, messages=messages), place, has_ended)
        self._check_length(added, max_tokens)
        said = before.opener + renderer.codec.decode(sample.response_ids)
        return replace(before.extended(chat, said, sample.response_ids, added), parent=parent)


def _meaning(message: Message) -> tuple[object, ...]:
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
