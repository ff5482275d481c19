"""Read the episodes in a run's own samples log, whose `messages` hold the turns."""

from afterword._support.cells import plain
from afterword._support.json_types import JsonObject
from afterword.chat.messages import Message

OBSERVATION, NEW_CONTEXT = "environment", "new context"  # roles that only an environment's log has


def logged_turns(row: JsonObject) -> list[Message]:
    """Return what followed a line's prompt, if that is more than its one completion."""
    messages = plain(row.get("messages"))
    if not isinstance(messages, list) or len(messages) < 2:
        return []
    is_log = all(isinstance(message, dict) and "role" in message for message in messages)
    return messages if is_log and messages[-1]["role"] == "assistant" else []


def is_played(row: JsonObject) -> bool:
    """Check whether a line's replies are an environment's actions, which are logged as sampled.

    Those of tools and agents are logged as parsed messages, and their notes count forks.
    """
    notes = row.get("notes")
    if isinstance(notes, dict) and notes.get("turns"):
        return notes.get("forks") is None
    roles = {message["role"] for message in logged_turns(row)}
    return isinstance(row.get("prompt"), str) or bool(roles & {OBSERVATION, NEW_CONTEXT})


def whole_chat(prompt: list[Message], turns: list[Message]) -> list[Message]:
    """Put an agent's turns after its prompt. They begin where they depart from that prompt."""
    if turns[0]["role"] == "assistant":
        return [*prompt, *turns]
    keeps_system = turns[0]["role"] != "system" and prompt[0]["role"] == "system"
    return [*prompt[:keeps_system], *turns]


def unlogged_replies(row: JsonObject) -> int:
    """Count the replies that a line lacks, because its agent left them out of its last chat."""
    notes = row.get("notes")
    turns = notes.get("turns") if isinstance(notes, dict) else None
    logged = sum(message["role"] == "assistant" for message in logged_turns(row)) or 1
    return max(turns - logged, 0) if isinstance(turns, int) else 0


def has_no_reply(row: JsonObject) -> bool:
    """Check whether a line is of an episode that failed before the model was asked."""
    notes = row.get("notes")
    return isinstance(notes, dict) and notes.get("turns") == 0
