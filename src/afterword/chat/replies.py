"""Write a stored reply as the model would have sampled it after its prompt.

A template's finished chat does not always go on from its own prompt: it may drop the thinking that
the prompt opens, or end a turn with no token that stops sampling.
"""

import logging
import os
import re
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from afterword._support.spans import any_of
from afterword.chat.codec import Codec
from afterword.chat.messages import REASONING_KEYS, Chat, Message
from afterword.chat.template import MARK, QUESTION, ChatTemplate
from afterword.errors import UsageError
from afterword.settings.sampling import THINK_TAGS

log = logging.getLogger(__name__)

_CLOSERS = dict(THINK_TAGS)
_OPEN, _CLOSE = any_of(_CLOSERS), any_of(_CLOSERS.values())
_TAG = re.compile(f"{_OPEN}|{_CLOSE}")
# Some templates write only the closing tag where there is no thinking.
_EMPTY = rf"(?:(?:{_OPEN})\s*(?:{_CLOSE})|</think>)\s*"
_EMPTY_THINKING = re.compile(rf"\s*{_EMPTY}")
_PROMPTS_TAGS = re.compile(rf"(?:(?P<open>{_OPEN})\s*|{_EMPTY})\Z")


class Layout(NamedTuple):
    """What a template puts around a reply's text."""

    lead: str  # between the prompt and the text
    ending: str  # after the text, through the token that ends the turn
    rest: str  # after that, and never sampled


class Replies:
    """A converter between assistant messages and the text that a model samples for them."""

    def __init__(self, template: ChatTemplate, codec: Codec) -> None:
        self.template, self.codec, self._has_warned = template, codec, False
        self._eos: str = codec.tokenizer.eos_token or ""

    def written(self, chat: Chat, prompt: str) -> str:
        """Render the chat's last message as it follows `prompt`, through its end-of-turn token."""
        self.template.check(chat, "finished")
        message = chat.messages[-1]
        opening = open_thinking(prompt)
        thinking, answer = _split_thinking(message.get("content", ""), opening)
        reasoning = message.get("thinking", "") or _TAG.sub("", thinking).strip()
        apart = message | dict.fromkeys(REASONING_KEYS, reasoning) | {"content": answer.lstrip()}
        for form in [message, apart] if thinking else [message]:
            whole = self._finished(chat, form)
            reply = whole[len(prompt) :]
            if whole.startswith(prompt) and _holds(reply, f"{reasoning}<think>{answer}", opening):
                return self._ended(reply, chat)

        if opening:
            gap = "\n" * opening.endswith("\n")
            closing = f"{gap}{_CLOSERS[opening.strip()]}{gap * 2}"
            thinking = thinking.lstrip().removeprefix(opening.strip()).lstrip("\n")
            thinking = thinking or reasoning + closing
        elif reasoning and (not thinking or _PROMPTS_TAGS.search(prompt)):
            self._warn_of_reasoning(chat.where)
            thinking, answer = "", answer.lstrip()
        return self._ended(thinking + self._body(chat, prompt, answer), chat)

    def parsed(self, text: str, prompt: str) -> Message:
        """Parse sampled text into a message, without the marks that the template adds again."""
        opening, message = open_thinking(prompt), {"role": "assistant"}
        thought = {"content": f"{MARK}2"} | dict.fromkeys(REASONING_KEYS, f"{MARK}1")
        whole = self._finished(Chat([QUESTION, message]), message | thought)
        between = whole.partition(f"{MARK}1")[2].partition(f"{MARK}2")[0].strip()
        if between and between in text:
            reasoning, _, text = text.partition(between)
            lead = whole.partition(f"{MARK}1")[0].removeprefix(self._header).strip()
            message |= dict.fromkeys(REASONING_KEYS, reasoning.strip().removeprefix(lead).strip())
        else:
            text = opening + text.removeprefix(self.layout.lead)
        return message | {"content": self._without_ending(text)}

    def bare(self, answer: str) -> str:
        """Remove the marks that the template puts around a reply's text."""
        lead = self.layout.lead.strip()
        return self._without_ending(answer.split(lead, 1)[-1] if lead else answer)

    def ending_after(self, text: str) -> str:
        """Return what sampled text still lacks to end its turn."""
        ending = self.layout.ending
        last = self.codec.last_token(text)
        if last and last in ending:
            return ending.partition(last)[2]
        return ending if self.codec.last_token(ending) else ending + self._eos

    @cached_property
    def layout(self) -> Layout:
        """Find what the template puts around a reply, by rendering a placeholder."""
        whole = self._finished(Chat([QUESTION, {}]), {"role": "assistant", "content": MARK})
        before, _, after = whole.partition(MARK)
        lead = before[len(self._header) :] if before.startswith(self._header) else ""
        eos = self.codec.find_eos(after)
        if eos:
            ending = after[: eos.end()]
        elif after and self._header.endswith(after):  # it prompts for a reply, asked or not
            ending = self.codec.leading_token(after)
        else:
            ending = after.rstrip()
        return Layout(without_empty_thinking(lead), ending, after[len(ending) :])

    @cached_property
    def _header(self) -> str:
        """A short chat's prompt, up to any thinking tags at its end."""
        try:
            return _PROMPTS_TAGS.sub("", self.template.render(Chat([QUESTION]), "prompt"))
        except UsageError:  # it needs more than a question
            return ""

    def _without_ending(self, text: str) -> str:
        ending = self.layout.ending
        return text.removesuffix(ending.removesuffix(self.codec.last_token(ending)))

    def _finished(self, chat: Chat, reply: Message) -> str:
        try:
            return self.template.render(_with_last(chat, reply), "finished")
        except UsageError:  # some refuse thinking in the content
            return ""

    def _body(self, chat: Chat, prompt: str, answer: str) -> str:
        """Render the last message with `answer` as its text, and no thinking."""
        message = {k: x for k, x in chat.messages[-1].items() if k not in REASONING_KEYS}
        message |= {"content": MARK} if answer else {"content": ""} if "content" in message else {}
        whole = self.template.render(_with_last(chat, message), "finished")
        if not whole.startswith(header := _PROMPTS_TAGS.sub("", prompt)):
            marked = self._finished(chat, {"role": "assistant", "content": MARK})
            header = marked.partition(MARK)[0].removesuffix(self.layout.lead)
            header = os.path.commonprefix([header, whole])  # noqa: RUF071
        body = without_empty_thinking(whole[len(header) :])
        return body.replace(MARK, answer) if answer else body

    def _ended(self, reply: str, chat: Chat) -> str:
        codec, layout = self.codec, self.layout
        reply = reply.removesuffix(layout.rest)
        if layout.ending and codec.last_token(reply.rstrip()):
            return reply.rstrip()
        if reply.endswith(codec.eos_texts):
            return reply
        return reply + (self._next_role(chat) or self._eos)

    def _next_role(self, chat: Chat) -> str:
        """Return the next speaker's token if that is what ends a turn, else ""."""
        role = "tool" if "tool_calls" in chat.messages[-1] else "user"
        longer = replace(chat, messages=[*chat.messages, {}])
        whole = self._finished(longer, {"role": role, "content": MARK}).rpartition(MARK)[0]
        text = self._finished(chat, chat.messages[-1])[-8:]
        after = whole.rpartition(text)[2] if text and text in whole else ""
        return next(filter(after.startswith, self.codec.eos_texts), "")

    def _warn_of_reasoning(self, where: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s has reasoning that is not trained, as the chat template has no place for it "
                "after its prompt. Switch thinking on in chat_template_kwargs; or, if the model "
                "has no such switch, write it into the content.",
                where,
            )


def open_thinking(prompt: str) -> str:
    """Return the opening think tag that ends a prompt, with its trailing space, else ""."""
    tags = _PROMPTS_TAGS.search(prompt[-200:])
    return tags[0] if tags and tags["open"] else ""


def has_closed_thinking(prompt: str) -> bool:
    """Check whether a prompt ends with empty thinking, as where thinking is switched off."""
    tags = _PROMPTS_TAGS.search(prompt[-200:])
    return bool(tags and not tags["open"])


def split_reasoning(text: str, prompt: str) -> tuple[str, str]:
    """Split sampled text into its reasoning, without tags, and the rest."""
    opening = open_thinking(prompt)
    thinking, answer = _split_thinking(text, opening)
    if not thinking and (opening or re.match(rf"\s*(?:{_OPEN})", text)):  # it was never closed
        thinking, answer = text, ""
    return _TAG.sub("", thinking).strip(), answer


def without_empty_thinking(reply: str) -> str:
    empty = _EMPTY_THINKING.match(reply)
    return reply[empty.end() :] if empty else reply


def _with_last(chat: Chat, message: Message) -> Chat:
    return replace(chat, messages=[*chat.messages[:-1], message])


def _split_thinking(content: str, opening: str) -> tuple[str, str]:
    """Split a text into its leading thinking, with the tags, and the rest."""
    tag = re.match(rf"\s*({_OPEN})", content)
    closer = _CLOSERS.get(tag[1] if tag else opening.strip())
    if closer is None or closer not in content:
        return "", content
    end = content.index(closer) + len(closer)
    return content[:end], content[end:]


def _holds(reply: str, text: str, opening: str) -> bool:
    """Check that a reply has all of `text`, and closes the span that its prompt opened, once."""
    if opening and (_CLOSERS[opening.strip()] not in reply or opening.strip() in reply):
        return False
    return all(piece.strip() in reply for piece in _TAG.split(text))
