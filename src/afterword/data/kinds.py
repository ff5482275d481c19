"""Tell what kind of rows a table holds, and so which methods suit it."""

from afterword.data.table import Table
from afterword.errors import UsageError

CHAT_COLUMNS = ("messages", "conversations", "conversation")  # each holds a whole chat
TEXT_COLUMNS = (
    "text",
    "completion",
    "messages",
    "input_ids",
    *CHAT_COLUMNS[1:],
    "output",
    "response",
)
REWARD_COLUMNS = ("reward", "score", "label")
QUESTION_COLUMNS = ("question", "query", "problem", "input", "context")
CHOSEN_COLUMNS = ("chosen", "preferred_output")  # the second is OpenAI's name
REJECTED_COLUMNS = ("rejected", "non_preferred_output")


def has_pairs(table: Table) -> bool:
    return any(map(table.find, CHOSEN_COLUMNS)) and any(map(table.find, REJECTED_COLUMNS))


def advice(table: Table) -> str:
    """Say what the table holds and which methods suit that; "" if its columns do not tell."""
    if has_pairs(table):
        kind, methods = "preference pairs", "dpo or --algorithm reward_model"
    elif table.find("interactions"):
        kind, methods = "dialogues", "memory"
    elif any(map(table.find, TEXT_COLUMNS)) and any(map(table.find, REWARD_COLUMNS)):
        kind, methods = "scored text", "ilql"
    elif any(map(table.find, TEXT_COLUMNS)):
        kind, methods = "text with no scores", "sft"
    elif table.find("prompt") or table.find("instruction"):
        kind, methods = "prompts", "dapo with a --reward, or --algorithm distill with a --teacher"
    else:
        return ""
    return f"{table.name} holds {kind}: the method for that is --algorithm {methods}."


def required(table: Table, column: int | str | None, setting: str, usual: tuple[str, ...]) -> str:
    """Find the column that a setting names, or else one with a usual name.

    Without either the table is of another kind, and the error names the method that suits it.
    """
    if column is not None:
        return table.require(column, setting)
    try:
        return table.require(next(filter(table.find, usual), usual[0]), setting)
    except UsageError as error:
        raise UsageError(f"{str(error).rstrip()} {advice(table)}".rstrip()) from None
