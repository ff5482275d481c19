"""Track an episode's context as actions and observations are added to it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from afterword._support.cells import checked_text
from afterword.chat.codec import Ids, Text
from afterword.chat.messages import Chat, Message, checked_messages, normalised, tool_name
from afterword.chat.renderer import Renderer
from afterword.chat.replies import open_thinking
from afterword.chat.template import MARK, marked_call
from afterword.errors import UsageError


@dataclass(frozen=True)
class History:
    """An episode's context so far, as messages and as rendered text."""

    renderer: Renderer
    chat: Chat  # with no messages where the context is plain text
    text: str  # all that the model has read
    has_placeholders: bool = False  # for replies that the template could not write

    def restarted(self, context: Text, where: str) -> "Change":
        """Replace the context with a new one. The row's tools and template arguments stay."""
        if isinstance(context, str):
            chat, text = replace(self.chat, messages=[]), checked_text(context, where)
        elif not context:
            raise UsageError(f"{where} has no messages.")
        else:
            chat = Chat(_messages(context, where), self.chat.arguments, where)
            text = self.renderer.prompt(chat)
        return self._rewritten(chat, text)

    def after(self, reply: str, ending: str, observation: Text) -> "Change":
        """Add a sampled reply and the observation that answers it to the context.

        `ending` is the EOS that was sampled after `reply`, or "" if the reply was cut short.
        """
        where = "The observation"
        if not self.chat.messages:
            if not isinstance(observation, str):
                raise UsageError(f"{where} is messages, and the prompt is plain text.")
            return self._extended(self.chat, reply + ending, checked_text(observation, where))
        if isinstance(observation, str):
            observation = [{"role": "user", "content": observation}]
        new = _messages(observation, where)
        rewritten = None
        for messages in [] if self.has_placeholders else self._with_reply(reply):
            chat = Chat([*messages, *new], self.chat.arguments, where)
            try:
                text = self.renderer.prompt(chat)
            except UsageError:
                continue
            # Templates often trim a reply; the ids stay as they were sampled all the same.
            for said in (reply, reply.strip()):
                if text.startswith(known := self.text + said + ending):
                    return replace(self, text=known)._extended(chat, "", text[len(known) :])
            rewritten = chat, text  # as by a template that drops earlier thinking
        return (
            self._rewritten(*rewritten) if rewritten else self._spliced(reply, ending, new, where)
        )

    def _with_reply(self, reply: str) -> list[list[Message]]:
        """Return the messages with the reply as sampled, and with it as the template stores it."""
        *earlier, last = self.chat.messages
        if last["role"] == "assistant":  # it went on from a prefill
            return [[*earlier, last | {"content": last.get("content", "") + reply}]]
        forms = [
            {"role": "assistant", "content": open_thinking(self.text) + reply},
            self.renderer.replies.parsed(reply, self.text),
        ]
        return [[*earlier, last, form] for form in forms[forms[0] == forms[1] :]]

    def _spliced(self, reply: str, ending: str, new: list[Message], where: str) -> "Change":
        """Keep a reply that the template cannot write, and add what it puts after a placeholder."""
        placeholder: Message = {"role": "assistant", "content": MARK}
        if is_call := bool(new) and new[0]["role"] == "tool":
            names = map(tool_name, self.chat.arguments.get("tools", ()))
            name = new[0].get("name") or max(filter(reply.count, names), key=len, default="tool")
            placeholder = marked_call(name, new[0].get("tool_call_id", "a1b2c3d4e"))
            new = [{"tool_call_id": placeholder["tool_calls"][0]["id"]} | new[0], *new[1:]]
        chat = Chat([*self.chat.messages, placeholder, *new], self.chat.arguments, where)
        text = self.renderer.after_mark(chat, is_call, bool(ending))
        return replace(self, has_placeholders=True)._extended(chat, reply + ending, text)

    def _extended(self, chat: Chat, said: str, text: str) -> "Change":
        (ids,) = self.renderer.codec.encode_after([(self.text + said, text)])
        return Change(replace(self, chat=chat, text=self.text + said + text), text, ids, True)

    def _rewritten(self, chat: Chat, text: str) -> "Change":
        (ids,) = self.renderer.encode([text])
        return Change(History(self.renderer, chat, text), text, ids, False)


class Change(NamedTuple):
    """A new history, with the tokens that continue the old context or replace it."""

    history: History
    text: str  # what is added after the action; or all of a new context
    ids: Ids  # of that text
    continues: bool


def _messages(given: list[Message], where: str) -> list[Message]:
    return normalised(checked_messages(given, where), where)
