"""Write a grammar in llguidance's dialect of Lark."""

import json

from afterword.chat.limits import MAX_GRAMMAR_CHARACTERS
from afterword.chat.messages import Json
from afterword.errors import UsageError

ANY = "/(?s:.*)/"
SPACE = r"/[ \n]{0,4}/"  # bounded, or a weak model would write it until its tokens run out
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}"}


class Rules:
    """A grammar's rules. Each is named as it is added, and equal ones are kept once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by what follows the name
        self._characters = 0

    def rule(self, body: str) -> str:
        return self._add("rule", f": {body}")

    def terminal(self, *parts: str) -> str:
        """Join literals and patterns into one lexeme. The lexer takes the longest that it can."""
        return self._add("TERMINAL", f":  {' '.join(parts)}")

    def shortest(self, *parts: str) -> str:
        """Join them into a lexeme that ends as soon as it can."""
        return self._add("lazy", f"[lazy]: {' '.join(parts)}")

    def json(self, schema: Json) -> str:
        # The options replace any of the schema's own, which could switch its checks off.
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + x for x, name in self._names.items())])

    def _add(self, kind: str, definition: str) -> str:
        if definition not in self._names:
            self._names[definition] = f"{kind}_{len(self._names)}"
            self._characters += len(definition)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise UsageError(
                "The call's schemas are too large to enforce. Give fewer strict tools."
            )
        return self._names[definition]


def literal(text: str) -> str:
    return json.dumps(text)


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"
