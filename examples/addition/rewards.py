"""The tutorial's own rewards: one with a flaw, and the same one mended."""

import re


def brevity(completions):
    """Take 0.1 off for each character of the reply."""
    return [-0.1 * len(messages[-1]["content"]) for messages in completions]


def brevity_if_right(completions, answer):
    """Pay up to 1 for a short reply, but only if its last number is the answer."""
    scores = []
    for messages, right in zip(completions, answer, strict=True):
        reply = messages[-1]["content"]
        is_right = re.findall(r"\d+", reply)[-1:] == [str(right)]
        scores.append(max(0, 1 - len(reply) / 100) if is_right else 0)
    return scores
