"""Lists of samples and scores, as offline training takes them from Python."""

from collections.abc import Sequence
from typing import Any, Literal

from afterword.chat.codec import Codec
from afterword.chat.renderer import Renderer
from afterword.data.scored import scored_samples
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.methods.offline.experience import Experience, Experiences, SampleFormat
from afterword.model.border import Tokenizer
from afterword.settings.data import DataSettings, ScoredColumns


def as_rows(samples: Sequence[Any], rewards: Sequence[float] | None) -> list[dict[str, Any]]:
    """Turn parallel lists of samples and rewards into rows of data."""
    if rewards is None:
        return [{"text": sample} for sample in samples]
    if len(samples) != len(rewards):
        raise UsageError(f"There are {len(samples)} samples and {len(rewards)} rewards.")
    scores = rewards.tolist() if hasattr(rewards, "tolist") else rewards
    return [{"text": text, "reward": score} for text, score in zip(samples, scores, strict=True)]


def make_experience(
    samples: Sequence[Any],
    rewards: Sequence[float],
    tokenizer: Tokenizer,
    *,
    max_length: int | None = None,
    truncate: Literal["right", "left"] = "left",
    split_token: str | None = None,
) -> list[Experience]:
    """Return what ILQL trains on for each sample: its ids, actions, states and rewards.

    A sample is a string, alternating prompts and outputs, chat messages, or token ids. Rewards
    are standardised over all the samples. A chat whose template rewrites earlier turns gives
    one experience for each of its rows.
    """
    if truncate not in ("right", "left"):
        raise UsageError(f"truncate must be 'right' or 'left'; found {truncate!r}.")
    table = Table("samples", as_rows(samples, rewards))
    scored = list(scored_samples(table, DataSettings(), ScoredColumns(), needs_reward=True))
    encoding = SampleFormat(Renderer(Codec(tokenizer, None)), max_length, truncate, split_token)
    experiences = Experiences(scored, encoding, table.where)
    experiences.warn_if_flat()
    return [row for index in range(len(experiences)) for row in experiences.experiences(index)]
