"""Carry a chat template over to Ollama, whose templates are written in Go's language.

The template is not translated. It is run on marks, to find what it writes between messages, and
that layout must then give the same text as the template on other chats.
"""

from dataclasses import dataclass
from itertools import count

from afterword.chat.messages import Chat, Message
from afterword.chat.template import MARK, ChatTemplate
from afterword.errors import UsageError
from afterword.settings.sampling import THINK_TAGS

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_TRIED = {
    "u": "one message",
    "su": "a system message",
    "uau": "a second turn",
    "suau": "a second turn after a system message",
    "uauau": "a third turn",
    "suauau": "a third turn after a system message",
}
_TEXTS = ("Text {}.", ' \n{{"a": <b>}} & é\n\n{}\t \n')
# Go's templates have no function for this. The length of `slice $text 1` is the last index.
_TRIM = r"""
{{- define "trimmed" }}{{ $text := . }}
  {{- range len $text }}
    {{- $last := len (slice $text 1) }}
    {{- if eq (slice $text 0 1) " " "\n" "\t" "\r" }}{{ $text = slice $text 1 }}
    {{- else if eq (slice $text $last) " " "\n" "\t" "\r" }}{{ $text = slice $text 0 $last }}
    {{- else }}{{ break }}{{ end }}
  {{- end }}{{ $text }}
{{- end }}"""


@dataclass(frozen=True)
class Layout:
    """The texts that a chat template writes around messages."""

    opening: str  # before the first user's message, if no system message comes first
    around_system: tuple[str, str] | None  # the second leads to that message; None if refused
    before_reply: str  # an earlier one
    after_reply: str  # up to the user's next message
    ending: str  # which asks for the reply
    trimmed: frozenset[str]  # the roles whose text loses the white space at its ends
    dropped_thinking: tuple[str, str] | None  # the tags of what earlier replies lose

    def render(self, messages: list[Message]) -> str:
        """Write a chat whose turns alternate, as `go_template` does."""
        parts, lead = [], self.opening
        for message in messages:
            role, text = message["role"], message["content"]
            text = text.strip() if role in self.trimmed else text
            if role == "system" and self.around_system:
                parts += [self.around_system[0], text]
                lead = self.around_system[1]
            elif role == "user":
                parts += [lead, text]
            else:
                parts += [self.before_reply, text]
                lead = self.after_reply
        return "".join(parts) + self.ending

    def go_template(self, added_bos: str) -> str:
        """Write the layout for Ollama, whose tokenizer puts `added_bos` before it."""
        system = [_failure("this model takes no system message")]
        if self.around_system:
            before, after = self.around_system
            before = before.removeprefix(added_bos)
            system = [_text(before), self._field("system", ".System"), _text(after)]
        thinking = []
        if self.dropped_thinking:
            # Ollama reads the tags here, and then returns the thinking apart from the reply.
            start, end = self.dropped_thinking
            thinking = [f"  {{{{- if false }}}}{start}{{{{ .Thinking }}}}{end}{{{{ end }}}}"]
        lines = [
            "{{- if .System }}",
            *(f"  {line}" for line in system),
            "{{- else }}",
            f"  {_text(self.opening.removeprefix(added_bos))}",
            "{{- end }}",
            "{{- $has_replied := false }}",
            "{{- range .Messages }}",
            *thinking,
            '  {{- if eq .Role "user" }}',
            f"    {{{{- if $has_replied }}}}{_text(self.after_reply)}{{{{ end }}}}",
            f"    {self._field('user', '.Content')}",
            "    {{- $has_replied = false }}",
            '  {{- else if eq .Role "assistant" }}',
            f"    {_text(self.before_reply)}",
            f"    {self._field('assistant', '.Content')}",
            "    {{- $has_replied = true }}",
            '  {{- else if ne .Role "system" }}',
            f"    {_failure('this model takes only system, user and assistant messages')}",
            "  {{- end }}",
            "{{- end }}",
            f"{{{{- if not $has_replied }}}}{_text(self.ending)}{{{{ end }}}}",
        ]
        return "\n".join(lines) + (_TRIM if self.trimmed else "")

    def _field(self, role: str, field: str) -> str:
        action = f'template "trimmed" {field}' if role in self.trimmed else field
        return f"{{{{- {action} }}}}"


def layout_of(template: ChatTemplate) -> Layout:
    """Find a template's layout, or refuse a template that no layout can stand for."""
    opening, before_reply, after_reply, ending = _between(template, "uau")
    around_system = None
    if _takes_system(template):
        before, after, _ = _between(template, "su")
        around_system = before, after
    roles = "suau" if around_system else "uau"
    padded = _rendered(template, _chat(roles, f" {MARK}{{}} "))
    trimmed = {_ROLES[x] for place, x in enumerate(roles) if f"{MARK}{place} " not in padded}
    dropped = next((tags for tags in THINK_TAGS if _drops_thinking(template, tags)), None)
    layout = Layout(
        opening, around_system, before_reply, after_reply, ending, frozenset(trimmed), dropped
    )
    for roles, name in _TRIED.items():
        for text in _TEXTS if around_system or "s" not in roles else ():
            _compare(layout, template, _chat(roles, text), name)
    return layout


def _between(template: ChatTemplate, roles: str) -> list[str]:
    """Return what the template writes before, between and after messages of these roles."""
    parts = _rendered(template, _chat(roles, MARK)).split(MARK)
    if len(parts) != len(roles) + 1:
        raise _refusal("it leaves out or repeats a message")
    return parts


def _takes_system(template: ChatTemplate) -> bool:
    try:
        return f"{MARK}0" in _rendered(template, _chat("su", MARK + "{}"))
    except UsageError:
        return False


def _drops_thinking(template: ChatTemplate, tags: tuple[str, str]) -> bool:
    chat = _chat("uau", "Text")
    chat[1]["content"] = f"{tags[0]}{MARK}{tags[1]}Text"
    try:
        return MARK not in _rendered(template, chat)
    except UsageError:  # it takes no such tags in a message
        return False


def _compare(layout: Layout, template: ChatTemplate, chat: list[Message], name: str) -> None:
    ours, theirs = layout.render(chat), _rendered(template, chat)
    if ours != theirs:
        at = next(x for x in count() if ours[x : x + 1] != theirs[x : x + 1])
        raise _refusal(
            f"what it writes between messages depends on the chat. With {name} it has "
            f"{theirs[at:][:40]!r}, where the Modelfile would have {ours[at:][:40]!r}"
        )


def _chat(roles: str, text: str) -> list[Message]:
    return [{"role": _ROLES[x], "content": text.format(place)} for place, x in enumerate(roles)]


def _rendered(template: ChatTemplate, messages: list[Message]) -> str:
    return template.render(Chat(messages, where="A chat that Ollama would be sent"), "prompt")


def _refusal(reason: str) -> UsageError:
    return UsageError(
        f"The chat template cannot be carried over to Ollama: {reason}. Leave out --ollama, and "
        "use a server that runs the template itself, such as llama.cpp's or vLLM."
    )


def _text(text: str) -> str:
    """Write an action that prints text. No text can end it, or the Modelfile's quotes."""
    escaped = (x if x.isprintable() and x not in '"\\' else _escape(x) for x in text)
    return f'{{{{- "{"".join(escaped)}" }}}}'


def _escape(character: str) -> str:
    return {"\n": r"\n", '"': r"\x22", "\\": r"\\"}.get(character, rf"\U{ord(character):08x}")


def _failure(message: str) -> str:
    """Write an action that fails the call: Go names the template that it cannot find."""
    return f'{{{{- template "{message}" . }}}}'
