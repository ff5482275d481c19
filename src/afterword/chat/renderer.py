"""Turn text and chats into ids: prompts to sample from, and stored replies to train on."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from afterword.chat.codec import Codec, Ids
from afterword.chat.messages import Chat
from afterword.chat.replies import Replies, without_empty_thinking
from afterword.chat.template import MARK, ChatTemplate, Ending
from afterword.chat.tool_calls import ReplyParser
from afterword.errors import UsageError

log = logging.getLogger(__name__)

Segments = list[Ids]  # one `Row` of a trajectory: context, trained, context, trained...


class Exchange(NamedTuple):
    """A rendered prompt, and the reply that follows it."""

    prompt: str
    reply: str


class Renderer:
    """The one converter of text and chats into token ids.

    `arguments` are for the chat template. A chat's own win over them.
    """

    def __init__(self, codec: Codec, arguments: Mapping[str, Any] | None = None) -> None:
        self.codec = codec
        self.template = ChatTemplate(codec.tokenizer, arguments, codec.processor_for)
        self.replies = Replies(self.template, codec)
        self.parser = ReplyParser(self.replies)
        self._has_warned = self._knows_turns = False

    def prompt(self, content: str | Chat) -> str:
        """Render the text that the model continues. A final assistant message is left open."""
        if isinstance(content, str):
            return content
        is_prefilled = content.messages[-1]["role"] == "assistant"
        return self._prompt(content, "prefill" if is_prefilled else "prompt")

    def encode(self, prompts: Sequence[str]) -> list[Ids]:
        return [self.codec.opened(ids) for ids in self.codec.encode(prompts)]

    def after_reply(self, chat: Chat, place: int, has_ended: bool) -> str:
        """Render what follows the sampled reply at `place` in a chat, by putting a mark for it.

        That includes the end-of-turn token, unless the reply `has_ended` with its own.
        """
        messages = list(chat.messages)
        calls = messages[place].get("tool_calls")
        messages[place] = {"role": "assistant", "content": MARK}
        if calls:
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {MARK: MARK}}}
            messages[place] = {"role": "assistant", "tool_calls": [*calls[:-1], last]}
        text = self.prompt(replace(chat, messages=messages)).rpartition(MARK)[2]
        eos = self.codec.find_eos(text) if calls else None
        if eos:
            text = text[eos.start() :]
        return text.removeprefix(self.codec.leading_token(text)) if has_ended else text

    def exchanges(self, chat: Chat) -> Iterator[Exchange]:
        """Yield each reply that is trained, with the prompt that it would be sampled from."""
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" or not message.get("weight", 1):
                continue
            before = replace(chat, messages=chat.messages[:index])
            if any(earlier["role"] == "user" for earlier in before.messages):
                prompt: str | None = self._prompt(before, "prompt")
            else:
                prompt = self._greeting_prompt(before)
            if prompt is not None:
                through = replace(chat, messages=chat.messages[: index + 1])
                yield Exchange(prompt, self.replies.written(through, prompt))

    def completed(self, chat: Chat, completion: str, cut_off: bool) -> Exchange:
        """Pair a chat's prompt with a verbatim completion, whose turn is ended unless cut off."""
        prompt = self.prompt(chat)
        if cut_off:
            return Exchange(prompt, completion)
        return Exchange(prompt, completion + self.replies.ending_after(completion))

    def rows(self, exchanges: Sequence[Exchange]) -> list[Segments]:
        """Encode exchanges into the segments of a trajectory's `Row`s.

        A `Row` grows for as long as each prompt continues it; any other starts a new one.
        """
        pairs = list(exchanges)
        for index, (prompt, reply) in enumerate(pairs[:-1]):
            # Qwen3 writes empty thinking into the last reply alone, which is not worth a `Row`.
            bare = Exchange(prompt, without_empty_thinking(reply))
            if bare.reply != reply and pairs[index + 1].prompt.startswith(prompt + bare.reply):
                pairs[index] = bare
        prompts = self.encode([pair.prompt for pair in pairs])
        rows: list[Segments] = []
        held: Ids = ()
        for prompt_ids, reply_ids in zip(prompts, self.codec.encode_after(pairs), strict=True):
            if held and prompt_ids[: len(held)] == held:
                rows[-1] += [prompt_ids[len(held) :], reply_ids]
            else:
                rows.append([prompt_ids, reply_ids])
            held = prompt_ids + reply_ids
        return rows

    def _prompt(self, chat: Chat, ending: Ending) -> str:
        text = self.template.render(chat, ending)
        self.template.check(chat, ending)
        if not self._knows_turns:
            self._knows_turns = True
            # A base model's EOS often ends a document, and another token a turn.
            self.codec.stop_at(self.codec.last_token(self.replies.layout.ending))
        return text

    def _greeting_prompt(self, before: Chat) -> str | None:
        """Render the prompt of a reply that no user asked for; None if the template has none."""
        try:
            if before.messages:
                return self._prompt(before, "prompt")
            marked = replace(before, messages=[{"role": "assistant", "content": MARK}])
            return self.template.render(marked, "finished").partition(MARK)[0]
        except UsageError:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "%s opens with a reply, which is not trained: the chat template prompts for "
                    "none before a user's message.",
                    before.where,
                )
            return None
