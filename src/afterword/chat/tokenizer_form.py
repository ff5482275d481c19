"""Read tool calls by a tokenizer's own response template, for a family with no form here."""

import re
from typing import TYPE_CHECKING

from afterword._support.spans import any_of
from afterword.chat.call_forms import NOT_CLOSED, WrittenCall
from afterword.chat.messages import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TokenizerForm:
    """transformers' parser, with checks: by itself it takes what it can of a broken call."""

    family = ""
    opening = ""  # a call may be anywhere, and its parser may change the text beside it

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._template: Json = getattr(tokenizer, "response_template", None) or {}
        self._field: Json = self._template.get("fields", {}).get("tool_calls", {})
        self._options: Json = self._field.get("content_args", {})
        self.end_tags = self._literals("close")
        is_tagged = self._field.get("content") in ("xml-inline", "kv-lines")
        self.has_bare_values = is_tagged and "value_parser_by" not in self._options

    def read(self, text: str, eos: str) -> tuple[str, list[WrittenCall]]:
        """Return the text beside the calls, and the calls. Raises if any is broken."""
        opener, closer, position = self._pattern("open"), self._pattern("close"), 0
        while position < len(text) and (opening := opener.search(text, position)):
            closing = closer.search(text + eos, opening.end())
            # A call that only the reply's end closes is whole if the model chose that end.
            if not closing or not (closing[0] or eos):
                raise ValueError(NOT_CLOSED)
            self._check_arguments(text[opening.end() : closing.start()])
            position = max(closing.end(), position + 1)
        parsed: Json = self._tokenizer.parse_response(text, self._template, prefix="")
        functions = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
        calls = [WrittenCall(x.get("name"), x.get("arguments")) for x in functions]
        return parsed.get("content") or "", calls

    def _check_arguments(self, body: str) -> None:
        if "tag_pattern" in self._options:
            rest = re.sub(self._options["tag_pattern"], "", body, flags=re.S)
            if re.sub(r"</[^<>]*>", "", rest).strip():
                raise ValueError("it has text outside its arguments")

    def _pattern(self, side: str) -> re.Pattern[str]:
        pattern = self._field.get(f"{side}_pattern") or any_of(self._literals(side))
        return re.compile(pattern or r"\Z", re.S)

    def _literals(self, side: str) -> tuple[str, ...]:
        texts = self._field.get(side, ())
        return (texts,) if isinstance(texts, str) else tuple(texts)
