"""Find a request's stop strings in the answer of a reply, which follows its thinking."""

from collections.abc import Sequence

from afterword.chat.replies import Replies, split_reasoning
from afterword.settings.sampling import THINK_TAGS


def find_stop(
    replies: Replies, prompt: str, opener: str, completion: str, stop: Sequence[str]
) -> tuple[int, int] | None:
    """Return where the first stop string starts and ends in `completion`, if one is there.

    The reply is `opener`, which was written for the model, and then `completion`.
    """
    text = opener + completion
    if not stop or any(tag.startswith(text.lstrip()) for tag, _ in THINK_TAGS):
        return None  # it may be about to think
    answer, lead = split_reasoning(text, prompt)[1], replies.layout.lead.strip()
    if lead and lead in answer:
        answer = answer.partition(lead)[2]
    elif lead and lead.startswith(answer.lstrip()):
        return None
    start = max(len(completion) - len(answer), 0)
    # The blank lines that follow the thinking are no part of the answer, so they end nothing.
    first = len(completion) - len(answer.lstrip())
    places = [(completion.find(x, max(start, first - len(x) + 1)), len(x)) for x in stop]
    return min(((at, at + length) for at, length in places if at >= 0), default=None)
