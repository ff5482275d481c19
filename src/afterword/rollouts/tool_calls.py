"""Parse a sampled reply into an assistant message, with its reasoning and its tool calls."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from afterword.data.chats import Chat
from afterword.data.messages import REASONING_KEYS, Message, normalised
from afterword.data.template import MARK, MARKED_TOOL, QUESTION, marked_call
from afterword.errors import UsageError
from afterword.rollouts.replies import Replies, split_reasoning

Call = dict[str, Any]


def _form(opening: str, closing: str, content: str = "json", **options: Any) -> dict[str, Any]:
    """Make a response template for transformers' parser, from the patterns around a call."""
    function = {"name": "{name}", "arguments": "{content}"} if "<name>" in opening else "{content}"
    calls = {"open_pattern": opening, "close_pattern": closing, "repeats": True}
    calls |= {"content": content, "content_args": options, "transform": {"function": function}}
    return {"start_anchor": MARK, "fields": {"tool_calls": calls, "content": {"content": "text"}}}


_FORMS = (
    _form(r"\s*<tool_call>", r"</tool_call>\s*"),  # Qwen2.5, Qwen3, and the plain fallback
    _form(  # Qwen3.5
        r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        r"</tool_call>\s*",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    _form(  # GLM
        r"\s*<tool_call>(?P<name>[\w.-]+)",
        r"</tool_call>\s*",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    _form(  # Llama 3.1 and 3.2
        r'(?:<\|python_tag\|>)?\{(?:"type": "function", )?"name": "(?P<name>[^"]+)", '
        r'"parameters":',
        r"\}\s*\Z",
    ),
    _form(  # gpt-oss
        r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[\w.-]+)"
        r".*?<\|message\|>",
        r"<\|call\|>",
    ),
    _form(  # Gemma 4
        r"<\|tool_call>call:(?P<name>[\w.-]+)",
        r"<tool_call\|>(?:<\|tool_response>)?",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
)


class Parsed(NamedTuple):
    """An assistant message. A reply with a malformed call is all text, and `error` says why."""

    message: Message
    error: str = ""


class ReplyParser:
    """A parser of one model's replies. Its form of call is found by reading back a written one."""

    def __init__(self, replies: Replies) -> None:
        self.replies, self.tokenizer = replies, replies.codec.tokenizer

    def parse(self, text: str, prompt: str, tools: list[Any] | None) -> Parsed:
        """Parse the text that was sampled after `prompt`. Without tools, nothing is a call."""
        reasoning, answer = split_reasoning(text, prompt)
        message: Message = {"role": "assistant", "content": self.replies.bare(answer).strip()}
        message |= dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)
        if not tools:
            return Parsed(message)
        form = self._form
        try:
            content, calls = self._calls(answer, form, tools)
        except Exception as error:  # the parser raises many kinds, on text that can be anything
            return Parsed(message, str(error).partition("\n")[0][:200] or "it cannot be read")
        return Parsed(message | {"content": content, "tool_calls": calls} if calls else message)

    def opener(self, chat: Chat, prompt: str, name: str) -> str:
        """Return the text with which a call begins after `prompt`, through `name` if given."""
        called = Chat([*chat.messages, marked_call()], chat.arguments, chat.where)
        opener, _, rest = self.replies.written(called, prompt).partition(MARK)
        # What follows the name keeps the model from making it longer.
        return opener + name + re.split(r"[\w{]", rest)[0].rstrip(' "') if name else opener

    def check(self) -> None:
        """Refuse a model whose calls could not be parsed."""
        _ = self._form

    @cached_property
    def _form(self) -> dict[str, Any]:
        """The response template that reads this model's calls. Raises if none does."""
        template, arguments = self.replies.template, {"tools": [MARKED_TOOL]}
        prompt = template.render(Chat([QUESTION], arguments), "prompt")
        written = self.replies.written(Chat([QUESTION, marked_call()], arguments), prompt)
        for eos in self.replies.codec.eos_texts:
            written = written.removesuffix(eos)
        answer = split_reasoning(written, prompt)[1]
        for form in filter(None, [*_FORMS, getattr(self.tokenizer, "response_template", None)]):
            with suppress(Exception):
                (call,) = self._calls(answer, form, [MARKED_TOOL])[1]
                if call["function"] == marked_call()["tool_calls"][0]["function"]:
                    return form
        raise UsageError(
            "The model's chat template writes tool calls in a form that cannot be parsed. Set "
            "response_template on its tokenizer, or give a --tokenizer with another template."
        )

    def _calls(self, text: str, form: dict[str, Any], tools: list[Any]) -> tuple[str, list[Call]]:
        """Return the text beside the calls, and the calls."""
        parsed = self.tokenizer.parse_response(text, form, prefix="", tools=tools)
        if not parsed.get("tool_calls"):
            return "", []
        json.dumps(parsed, allow_nan=False)  # clients read the arguments as strict JSON
        (message,) = normalised([parsed | {"role": "assistant"}], "The reply")
        return message.get("content", "").strip(), message["tool_calls"]
