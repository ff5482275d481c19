"""What the model reads for one turn, and how the next turn's ids go on from it.

Rendering a history again would change its ids. So a context that continues another keeps that
one's ids and the sampled ones, and only what follows them is encoded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from afterword._support.cells import checked_text
from afterword.chat.codec import Ids, Text
from afterword.chat.messages import Chat, Json, Message, checked_messages, normalised, tool_name
from afterword.chat.renderer import Renderer
from afterword.chat.replies import open_thinking, split_reasoning
from afterword.chat.template import MARK, marked_call
from afterword.chat.tool_calls import Parsed
from afterword.errors import UsageError
from afterword.settings.sampling import THINK_TAGS
from afterword.trajectory import Trajectory


@dataclass(frozen=True, eq=False)
class TurnContext:
    """One turn's context, as messages, as rendered text and as ids."""

    renderer: Renderer
    chat: Chat  # with no messages where the context is plain text
    text: str
    ids: Ids = ()
    added: str | None = None  # the text after the last reply; None if all was rendered afresh
    only_grows: bool = False  # `chat` would not render as `text`, so it is never rendered whole
    opener: str = ""  # the start of a required tool call, with which `ids` end
    required_tool: str | None = None  # its name, or "" for any
    parent: "TurnReply | None" = None  # the reply that a `TurnBuilder` found it to go on from

    @classmethod
    def afresh(cls, renderer: Renderer, chat: Chat, text: str) -> "TurnContext":
        """Encode all of a rendered context."""
        return cls(renderer, chat, text, renderer.encode([text])[0])

    def extended(self, chat: Chat, said: str, said_ids: Ids, added: str) -> "TurnContext":
        """Add a reply with the ids that were sampled, and then more text."""
        before = self.text + said
        (added_ids,) = self.renderer.codec.encode_after([(before, added)])
        ids = self.ids + said_ids + added_ids
        return TurnContext(self.renderer, chat, before + added, ids, added, self.only_grows)

    def replaced(self, context: Text, where: str) -> "TurnContext":
        """Begin again with another context. The row's tools and template arguments stay."""
        if isinstance(context, str):
            chat = replace(self.chat, messages=[])
            return self.afresh(self.renderer, chat, checked_text(context, where))
        if not context:
            raise UsageError(f"{where} has no messages.")
        chat = Chat(_messages(context, where), self.chat.arguments, where)
        return self.afresh(self.renderer, chat, self.renderer.prompt(chat))

    def after(self, reply: str, ending: str, observation: Text, ids: Ids = ()) -> "TurnContext":
        """Add a reply that was sampled as `ids`, and the observation that answers it.

        `ending` is the EOS that was sampled after `reply`, or "" if the reply was cut short.
        """
        where = "The observation"
        if not self.chat.messages:
            if not isinstance(observation, str):
                raise UsageError(f"{where} is messages, and the prompt is plain text.")
            return self.extended(self.chat, reply + ending, ids, checked_text(observation, where))
        if isinstance(observation, str):
            observation = [{"role": "user", "content": observation}]
        new = _messages(observation, where)
        rewritten = None
        for messages in [] if self.only_grows else self._with_reply(reply):
            chat = Chat([*messages, *new], self.chat.arguments, where)
            try:
                text = self.renderer.prompt(chat)
            except UsageError:
                continue
            # Templates often trim a reply; the ids stay as they were sampled all the same.
            for said in (reply + ending, reply.strip() + ending):
                if text.startswith(self.text + said):
                    return self.extended(chat, said, ids, text[len(self.text + said) :])
            rewritten = chat, text  # as by a template that drops earlier thinking
        if rewritten:
            return self.afresh(self.renderer, *rewritten)
        # The template cannot write the reply, so take what it puts after a placeholder.
        chat = Chat(self._with_placeholder(reply, new), self.chat.arguments, where)
        added = self.renderer.after_reply(chat, len(self.chat.messages), bool(ending))
        return replace(self.extended(chat, reply + ending, ids, added), only_grows=True)

    @property
    def tools(self) -> list[Json]:
        """The tools that the reply may call."""
        tools = self.chat.arguments.get("tools") or []
        return [x for x in tools if not self.required_tool or tool_name(x) == self.required_tool]

    def requiring(self, tool: str) -> "TurnContext":
        """Make the reply begin a call of this tool, or of any if it is ""."""
        opener, after_name = self.renderer.parser.opener(self.chat, self.renderer.prompt(self.chat))
        opener += tool + after_name if tool else ""
        (ids,) = self.renderer.codec.encode_after([(self.text, opener)])
        return replace(self, ids=self.ids + ids, opener=opener, required_tool=tool)

    def parse(self, completion: str, eos: str = "") -> Parsed:
        """Parse text that was sampled from this context."""
        return self.renderer.parser.parse(self.opener + completion, self.text, self.tools, eos)

    def find_stop(self, completion: str, stop: Sequence[str]) -> tuple[int, int] | None:
        """Return where the first stop string after the thinking starts and ends, if one does."""
        text = self.opener + completion
        if not stop or any(tag.startswith(text.lstrip()) for tag, _ in THINK_TAGS):
            return None  # it may be about to think
        answer = split_reasoning(text, self.text)[1]
        lead = self.renderer.replies.layout.lead.strip()
        if lead and lead in answer:
            answer = answer.partition(lead)[2]
        elif lead and lead.startswith(answer.lstrip()):
            return None
        start = max(len(completion) - len(answer), 0)
        # The blank lines that follow the thinking are no part of the answer, so they end nothing.
        first = len(completion) - len(answer.lstrip())
        places = [(completion.find(x, max(start, first - len(x) + 1)), len(x)) for x in stop]
        return min(((at, at + length) for at, length in places if at >= 0), default=None)

    def _with_reply(self, reply: str) -> list[list[Message]]:
        """Return the messages with the reply as sampled, and with it as the template stores it."""
        *earlier, last = self.chat.messages
        if last["role"] == "assistant":  # it went on from a prefill
            return [[*earlier, last | {"content": last.get("content", "") + reply}]]
        sampled = {"role": "assistant", "content": open_thinking(self.text) + reply}
        stored = self.renderer.replies.parsed(reply, self.text)
        forms = [stored] if stored == sampled else [sampled, stored]
        return [[*earlier, last, form] for form in forms]

    def _with_placeholder(self, reply: str, new: list[Message]) -> list[Message]:
        """Return the messages with a mark for the reply, which is a call if a tool answers it."""
        if not new or new[0]["role"] != "tool":
            return [*self.chat.messages, {"role": "assistant", "content": MARK}, *new]
        result = {"tool_call_id": "a1b2c3d4e"} | new[0]
        names = map(tool_name, self.tools)
        name = result.get("name") or max(filter(reply.count, names), key=len, default="tool")
        return [*self.chat.messages, marked_call(name, result["tool_call_id"]), result, *new[1:]]


@dataclass(frozen=True, eq=False)
class TurnReply:
    """What the model answered in one turn."""

    context: TurnContext
    sample: Trajectory
    message: Message  # normalised: a call has an `id`, and its arguments are a dict
    error: str  # why a tool call could not be parsed; the message then has it as text


def _messages(given: list[Message], where: str) -> list[Message]:
    return normalised(checked_messages(given, where), where)
