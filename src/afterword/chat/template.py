"""Run a tokenizer's chat template, in the form that it takes, and check that it drops nothing."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from afterword.chat.messages import REASONING_KEYS, Chat, Json, Message
from afterword.chat.pictures.parts import in_parts, is_marked, mark, split_at_marks
from afterword.chat.pictures.processor import PictureProcessor
from afterword.chat.plain_tools import with_listed_tools, with_plain_tools
from afterword.errors import UsageError

# After the last message: the opening of a reply, more of that message, or nothing.
Ending = Literal["prompt", "prefill", "finished"]

MARK = "zQ7mark"  # a placeholder for text, to show where a template puts it
QUESTION: Message = {"role": "user", "content": "Hello"}
_MARKED_PARAMETERS = {"type": "object", "properties": {MARK: {"type": "string", "description": ""}}}
MARKED_TOOL = {
    "type": "function",
    "function": {"name": MARK, "description": "A tool.", "parameters": _MARKED_PARAMETERS},
}


def marked_call(name: str = MARK, call_id: str = "a1b2c3d4e") -> Message:
    """Make a reply that only calls a tool, with marks for arguments."""
    function = {"name": name, "arguments": {MARK: MARK}}
    call = {"id": call_id, "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def _no_processor(where: str) -> PictureProcessor:
    raise UsageError(f"{where} has a picture, and a reward model reads only text.")


class ChatTemplate:
    """A tokenizer's chat template, with its default arguments.

    The one place where messages become text. A chat's own arguments win over `arguments`.
    """

    def __init__(
        self,
        tokenizer: Any,
        arguments: Mapping[str, Any] | None = None,
        processor_for: Callable[[str], PictureProcessor] = _no_processor,
    ) -> None:
        self._processor_for = processor_for
        self.tokenizer, self.arguments = tokenizer, dict(arguments or {})
        self._checked: set[str] = set()

    def render(self, chat: Chat, ending: Ending) -> str:
        """Render a chat as text, with `ending` after its last message."""
        has_pictures = any(is_marked(x.get("content")) for x in chat.messages)
        processor = self._processor_for(chat.where) if has_pictures else None
        if not self.tokenizer.chat_template:
            raise UsageError(
                f"{chat.where} is chat messages, but the model has no chat template. "
                "Use an instruction-tuned model, or plain text without --chat."
            )
        messages, arguments = chat.messages, self.arguments | chat.arguments
        has_tools = arguments.get("tools") or any("tool_calls" in x for x in messages)
        try:
            if has_tools and not self._lists_tools:
                tools = self.schemas(arguments.pop("tools", None) or [])
                write = with_listed_tools if self._writes_calls else with_plain_tools
                messages = write(messages, tools, self._instruction_role)
            if processor:
                return self._with_pictures(messages, ending, arguments, processor)
            return self._apply(list(map(self._adapted, messages)), ending, arguments)
        except Exception as error:  # a template is a program, and can raise anything
            raise UsageError(
                f"{chat.where} does not fit the model's chat template: {error}"
            ) from None

    def check(self, chat: Chat, ending: Ending) -> None:
        """Refuse a chat of which the template would leave out a part.

        Of a finished chat, only the last message is checked. The answer depends on the chat's
        shape alone, so each shape is tried once, with a mark in place of each text.
        """
        arguments = self.arguments | chat.arguments
        tools = arguments.pop("tools", None)
        if tools and ending != "finished":
            self._check_tools(chat, ending)
        shapes = [
            (m["role"], bool(m.get("content")), "thinking" in m, len(m.get("tool_calls", ())))
            for m in chat.messages
        ]
        key = hashlib.sha256(repr((shapes, ending, arguments, bool(tools))).encode()).hexdigest()
        if key in self._checked:
            return
        marked = [_marked(message, index) for index, message in enumerate(chat.messages)]
        text = self.render(replace(chat, messages=marked), ending)
        written = set(re.findall(rf"{MARK}\d+(?:c\d+)?z", text))
        for index in range(len(marked) - 1 if ending == "finished" else 0, len(marked)):
            for sign, part in _parts(marked[index], is_reply=ending == "finished"):
                if sign not in written:
                    raise UsageError(
                        f"{chat.where}: the model's chat template drops {part} of message "
                        f"{index + 1} ({marked[index]['role']!r:.20}). Write it into the content "
                        "of a message that it keeps, or give a --tokenizer with another template."
                    )
        self._checked.add(key)

    def _check_tools(self, chat: Chat, ending: Ending) -> None:
        if "tools" in self._checked:
            return
        without = replace(chat, arguments=chat.arguments | {"tools": None})
        if self.render(chat, ending) == self.render(without, ending):
            raise UsageError(
                f"{chat.where} has tools, which the model's chat template drops. Describe them in "
                "a system message, or give a --tokenizer with another template."
            )
        self._checked.add("tools")

    def _with_pictures(
        self,
        messages: list[Message],
        ending: Ending,
        arguments: Mapping[str, Any],
        processor: PictureProcessor,
    ) -> str:
        """Render pictures as parts, and put their marks where the template has placeholders."""
        placeholder, shield = processor.placeholder, f"{MARK}placeholder"
        pictures = [x for each in messages for x in split_at_marks(each.get("content", ""))[1]]
        shown = []
        for message in messages:
            if "content" in message:  # a placeholder that is written as text is no picture's
                message = message | {"content": message["content"].replace(placeholder, shield)}
            is_in_parts = is_marked(message.get("content"))
            shown.append(in_parts(message) if is_in_parts else self._adapted(message))
        first, *later = self._apply(shown, ending, arguments).split(placeholder)
        if len(later) != len(pictures):
            raise UsageError(f"it shows {len(later)} pictures, and there are {len(pictures)}.")
        for picture in pictures:
            processor.expansion(picture)  # here, a refusal names the chat
        marked = (mark(picture) + text for picture, text in zip(pictures, later, strict=True))
        return "".join([first, *marked]).replace(shield, placeholder)

    def _apply(self, messages: list[Message], ending: Ending, arguments: Mapping[str, Any]) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=ending == "prompt",
            continue_final_message=ending == "prefill",
            **arguments,
        )

    def schemas(self, tools: list[Json]) -> list[Json]:
        """Have the tokenizer turn any functions among the tools into their schemas."""
        if not any(map(callable, tools)):
            return tools
        arguments = {"tools": tools, "chat_template": "{{ tools | tojson }}"}
        return json.loads(self._apply([QUESTION], "finished", arguments))

    def _adapted(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = _with_calls(message, *self._call_form)
        return _as_text_part(message) if self._needs_parts else message

    @cached_property
    def _lists_tools(self) -> bool:
        return MARK in self._probe([self._adapted(QUESTION)], tools=[MARKED_TOOL])

    @cached_property
    def _writes_calls(self) -> bool:
        """Whether it keeps a call that has content, as every parsed reply does."""
        reply = marked_call() | {"content": ""}
        return MARK in self._probe([self._adapted(QUESTION), self._adapted(reply)])

    @cached_property
    def _instruction_role(self) -> str:
        """The role of the message that lists the tools, where the template does not."""
        system = self._adapted({"role": "system", "content": MARK})
        return "system" if MARK in self._probe([system, self._adapted(QUESTION)]) else "user"

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template reads content only as a list of parts, as some vision models' do."""
        question = {"role": "user", "content": MARK}
        return MARK not in self._probe([question]) and MARK in self._probe(
            [_as_text_part(question)]
        )

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether the template needs arguments as JSON text, and whether a call needs content."""
        for as_text in (False, True):
            bare, filled = (
                self._probe([QUESTION, _with_calls(marked_call(), as_text, needs_content)])
                for needs_content in (False, True)
            )
            if _writes_call(filled):
                # Without content, some print "None", and some do not end the turn.
                is_alike = bare.count("None") == filled.count("None") and bare[-9:] == filled[-9:]
                return as_text, not (is_alike and _writes_call(bare))
            if _writes_call(bare):
                return as_text, False
        return False, True

    def _probe(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self._apply(messages, "finished", self.arguments | arguments)
        except Exception:
            return ""


def _with_calls(message: Message, as_text: bool, needs_content: bool) -> Message:
    def written(call: Json) -> Json:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    if as_text:
        message = message | {"tool_calls": list(map(written, message["tool_calls"]))}
    return {"content": ""} | message if needs_content else message


def _writes_call(text: str) -> bool:
    """Check that `marked_call` is there, and its arguments are not printed as a Python dict."""
    return text.count(MARK) >= 3 and f"{{'{MARK}'" not in text


def _as_text_part(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message.get("content", "")}]}


def _marked(message: Message, index: int) -> Message:
    marked = message | {key: "Thoughts" for key in REASONING_KEYS if key in message}
    if message.get("content"):
        marked["content"] = f"{MARK}{index}z"
    if message.get("tool_calls"):
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"a": f"{MARK}{index}c{place}z"}}}
            for place, call in enumerate(message["tool_calls"])
        ]
    return marked


def _parts(marked: Message, is_reply: bool) -> Iterator[tuple[str, str]]:
    """Yield the marks that must be rendered, each with its name for an error message.

    Text beside an earlier call may go, as thinking does.
    """
    calls = marked.get("tool_calls", ())
    for number, call in enumerate(calls, 1):
        yield call["function"]["arguments"]["a"], f"tool call {number}"
    if marked.get("content") and (is_reply or not calls):
        yield marked["content"], "the text"
