"""Parse a sampled reply into an assistant message, with its reasoning and its tool calls."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from afterword.chat.arguments import argument_types, cast
from afterword.chat.call_forms import FORMS, Form
from afterword.chat.limits import check_shape
from afterword.chat.messages import REASONING_KEYS, Chat, Json, Message, normalised, tool_name
from afterword.chat.replies import Replies, split_reasoning
from afterword.chat.template import MARK, MARKED_TOOL, QUESTION, marked_call
from afterword.chat.tokenizer_form import TokenizerForm
from afterword.errors import UsageError


class Parsed(NamedTuple):
    """An assistant message. A reply with a malformed call is all text, and `error` says why."""

    message: Message
    error: str = ""


class ReplyParser:
    """A parser of one model's replies. Its form of call is found by reading back a written one."""

    def __init__(self, replies: Replies) -> None:
        self.replies, self.tokenizer = replies, replies.codec.tokenizer

    def parse(self, text: str, prompt: str, tools: list[Json] | None, eos: str = "") -> Parsed:
        """Parse the text that was sampled after `prompt`. Only one of `tools` can be called.

        `eos` is the token that ended the text, if one did. In some forms it closes the call.
        """
        reasoning, answer = split_reasoning(text, prompt)
        message: Message = {"role": "assistant", "content": self.replies.bare(answer).strip()}
        message |= dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)
        if not tools:
            return Parsed(message)
        form = self.form
        try:
            content, calls = self._calls(answer, eos, form, tools)
        except Exception as error:  # a tokenizer's parser raises many kinds, on arbitrary text
            return Parsed(message, str(error).partition("\n")[0][:200] or "it cannot be read")
        return Parsed(message | {"content": content, "tool_calls": calls} if calls else message)

    def opener(self, chat: Chat, prompt: str) -> tuple[str, str]:
        """Return the text of a call after `prompt`: up to the tool's name, and just after it."""
        called = Chat([*chat.messages, marked_call()], chat.arguments, chat.where)
        opener, _, rest = self.replies.written(called, prompt).partition(MARK)
        # What follows the name keeps the model from making it longer. Tags are left whole.
        return opener, re.split(r"[\w{]", rest)[0].rstrip(' "<|')

    @property
    def end_tags(self) -> tuple[str, ...]:
        """The texts that end a call, after which the model could begin another."""
        return self.form.end_tags

    def check(self) -> None:
        """Refuse a model whose calls could not be parsed."""
        _ = self.form

    @cached_property
    def form(self) -> Form | TokenizerForm:
        """The form that reads this model's calls. Raises if none does."""
        template, arguments = self.replies.template, {"tools": [MARKED_TOOL]}
        prompt = template.render(Chat([QUESTION], arguments), "prompt")
        written = self.replies.written(Chat([QUESTION, marked_call()], arguments), prompt)
        answer = split_reasoning(written, prompt)[1]
        eos = max(filter(answer.endswith, self.replies.codec.eos_texts), key=len, default="")
        forms: list[Form | TokenizerForm] = [*FORMS, TokenizerForm(self.tokenizer)]
        for form in forms:
            with suppress(Exception):
                (call,) = self._calls(answer.removesuffix(eos), eos, form, [MARKED_TOOL])[1]
                if call["function"] == marked_call()["tool_calls"][0]["function"]:
                    return form
        raise UsageError(
            "The model's chat template writes tool calls in a form that cannot be parsed. Set "
            "response_template on its tokenizer, or give a --tokenizer with another template."
        )

    def _calls(
        self, text: str, eos: str, form: Form | TokenizerForm, tools: list[Json]
    ) -> tuple[str, list[Json]]:
        """Return the text beside the calls, and the calls."""
        content, written = form.read(text, eos)
        if not written:
            return "", []
        check_shape([call.arguments for call in written], "it")
        given = [{"function": call._asdict()} for call in written]
        (message,) = normalised([{"role": "assistant", "tool_calls": given}], "The reply")
        offered = {tool_name(x): x.get("function", x) for x in self.replies.template.schemas(tools)}
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name not in offered:
                raise ValueError(f"no tool is named {name:.60}. Use {', '.join(offered)}.")
            for key, value in arguments.items():
                types = argument_types(offered[name].get("parameters") or {}, key)
                if isinstance(value, str) and (form.has_bare_values or "string" not in types):
                    arguments[key] = cast(value, types)
        # Clients read the arguments as strict JSON, in UTF-8.
        json.dumps(message, allow_nan=False, ensure_ascii=False).encode()
        return self.replies.bare(content).strip(), message["tool_calls"]
