"""Rows as Memory RL reads them: episodes of turns, in RxNN's form or as chat messages."""

from dataclasses import dataclass, field, replace
from typing import Any

from afterword._support.cells import checked_text, parsed
from afterword.chat.messages import checked_messages, normalised
from afterword.data.chats import ChatReader
from afterword.data.prompts import CHAT_COLUMNS, with_own_system
from afterword.data.table import Table
from afterword.errors import UsageError

MAX_TURNS = 4096
_TURN_KEYS = ("query", "answer", "scored")


@dataclass(frozen=True)
class DialogueTurn:
    """One query of a dialogue, with the data's answer to it."""

    query: str
    answer: str | None  # None: a statement, which is written to memory and not answered
    is_scored: bool  # if not, the answer above is taken as given
    columns: dict[str, Any]  # its own and its episode's, for rewards
    where: str
    index: int  # among all the turns of its table


@dataclass(frozen=True)
class Dialogue:
    """One episode as text. The first turn is only ever written to memory."""

    turns: tuple[DialogueTurn, ...]
    system: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # for the chat template

    def shortened(self, questions: int | None, keep_last: bool) -> "Dialogue":
        """Cut after `questions` scored turns; with `keep_last`, keep one fewer and the last."""
        scored = [place for place, turn in enumerate(self.turns) if turn.is_scored]
        if questions is None or len(scored) <= questions:
            return self
        if not keep_last:
            return replace(self, turns=self.turns[: scored[questions - 1] + 1])
        dropped = scored[questions - 1 : -1]
        return replace(self, turns=tuple(x for i, x in enumerate(self.turns) if i not in dropped))


@dataclass
class TurnTable(Table):
    """A table with one row for each scored turn, which rewards are checked against."""

    places: list[str]

    def where(self, index: int) -> str:
        return self.places[index]


def has_dialogues(table: Table) -> bool:
    return table.find("interactions") is not None


def read_dialogues(table: Table, system: str | None = None) -> tuple[list[Dialogue], TurnTable]:
    """Read each row as a dialogue, and return them with the table of their scored turns."""
    column = next(filter(None, map(table.find, ("interactions", *CHAT_COLUMNS))), None)
    if column is None:
        raise UsageError(
            f"{table.name} has no episodes. Memory needs the columns query, answer and "
            f"interactions, or messages; it has {', '.join(table.columns)}."
        )
    dialogues, scored, reader = [], TurnTable(table.name, [], []), ChatReader(table)
    for index, row in enumerate(table.rows):
        where, own_system = table.where(index), None
        columns = {name: value for name, value in row.items() if name != column}
        items = _listed(row.get(column), f"{where}: {column!r}")
        if column.lower() in CHAT_COLUMNS:
            messages = with_own_system(table, row, column, checked_messages(items, where))
            own_system, items = _from_messages(normalised(messages, where), where)
        else:
            items = [{k: columns.pop(k) for k in list(columns) if k.lower() in _TURN_KEYS}, *items]
        if len(items) > MAX_TURNS:
            raise UsageError(f"{where} has {len(items)} turns; the limit is {MAX_TURNS}. Split it.")
        turns = []
        for place, item in enumerate(items):
            turn = _turn(item, columns, f"{where}, turn {place + 1}", place == 0, len(scored.rows))
            turns.append(turn)
            if turn.is_scored:
                scored.rows.append(turn.columns)
                scored.places.append(turn.where)
        if not any(turn.is_scored for turn in turns):
            raise UsageError(
                f"{where} has no scored turn after its first, which is only written to memory. "
                "Add one with an answer, or remove the row."
            )
        dialogues.append(Dialogue(tuple(turns), own_system or system, reader.arguments(index)))
    return dialogues, scored


def _listed(value: Any, where: str) -> list[Any]:
    if hasattr(value, "tolist"):  # pandas holds lists as arrays
        return value.tolist()
    value = parsed(value) if isinstance(value, str) else value  # as in a CSV cell
    if not isinstance(value, list):
        raise UsageError(f"{where} must be a list, or a list as JSON.")
    return value


def _from_messages(messages: list[dict[str, Any]], where: str) -> tuple[Any, list[dict[str, Any]]]:
    system, items = None, list[dict[str, Any]]()
    for place, message in enumerate(messages):
        role, content = message["role"].lower(), message.get("content")
        if "tool_calls" in message:
            raise UsageError(f"{where}, message {place + 1} calls a tool, which memory cannot.")
        if role == "system" and place == 0:
            system = content
        elif role == "user":
            items.append({"query": content})
        elif role == "assistant" and items and "answer" not in items[-1]:
            items[-1] |= {"answer": content, "scored": message.get("scored", message.get("weight"))}
        else:
            raise UsageError(
                f"{where}, message {place + 1} has the role {role!r}. After any system message, "
                "each must be the user's, or the assistant's answer to the one before."
            )
    return system, items


def _turn(
    item: object, shared: dict[str, Any], where: str, is_first: bool, index: int
) -> DialogueTurn:
    if not isinstance(item, dict):
        raise UsageError(f"{where} is {item!r:.40}; it must be an object with a query.")
    own = {key.strip().lower(): value for key, value in item.items()}
    query, answer = (_text(own.get(name), f"{where}: its {name}") for name in ("query", "answer"))
    if query is None:
        raise UsageError(f"{where} has no query. Its keys are: {', '.join(item) or 'none'}.")
    if own.get("scored") not in (None, True, False):
        raise UsageError(f"{where} has scored = {own['scored']!r:.40}; it must be true or false.")
    is_scored = answer is not None and not is_first and own.get("scored") in (None, True)
    others = {key: value for key, value in item.items() if key.strip().lower() not in _TURN_KEYS}
    columns = {**shared, **others, "prompt": query, "answer": answer, "history": [], "mode": ""}
    return DialogueTurn(query, answer, is_scored, columns, where, index)


def _text(value: object, where: str) -> str | None:
    if not isinstance(value, str | int | float | None):
        raise UsageError(f"{where} must be text; found {value!r:.40}.")
    return None if value is None else checked_text(str(value), where).strip() or None
