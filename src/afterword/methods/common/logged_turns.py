"""Replay a logged episode of an environment, to give each reply the context that it had."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from afterword.chat.context import TurnContext
from afterword.chat.messages import Chat, Message
from afterword.chat.renderer import Exchange, Renderer
from afterword.data.logs import NEW_CONTEXT, OBSERVATION
from afterword.errors import UsageError


def logged_exchanges(
    prompt: str | Chat, turns: Sequence[Message], cut_off: bool, renderer: Renderer
) -> Iterator[Exchange]:
    """Yield each reply in `turns`, after its context. Each is ended, but a last one `cut_off`."""
    is_chat = isinstance(prompt, Chat)
    chat = prompt if isinstance(prompt, Chat) else Chat([])
    context = TurnContext(renderer, chat, renderer.prompt(prompt))
    for reply, answers in _replies(turns):
        if is_chat:
            ending = renderer.replies.ending_after(reply)
        else:
            ending = renderer.codec.tokenizer.eos_token or ""
        yield Exchange(context.text, reply if cut_off and not answers else reply + ending)
        if not answers:
            continue
        role, text = answers[0]["role"], answers[0].get("content") or ""
        if role == NEW_CONTEXT:  # it is logged as rendered, so later turns can only be added to it
            if not isinstance(text, str):
                raise UsageError(f"{chat.where} has a new context with a picture. Remove the row.")
            context = replace(context, text=text, only_grows=True)
        else:
            context = context.after(reply, ending, text if role == OBSERVATION else answers)


def _replies(turns: Sequence[Message]) -> list[tuple[str, list[Message]]]:
    """Pair each reply with the messages that answered it."""
    replies: list[tuple[str, list[Message]]] = []
    for message in turns:
        if message["role"] == "assistant" or not replies:
            replies.append((message.get("content") or "", []))
        else:
            replies[-1][1].append(message)
    return replies
