"""A way to play a row: what happens between the model's turns. The driver does the rest."""

import json
import logging
import sys
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from afterword.chat.codec import Codec, Text
from afterword.chat.context import TurnContext
from afterword.chat.sizes import MOST_TOKENS, exceeds
from afterword.data.table import Table
from afterword.rollouts.episodes.calls import UserCall, Waiting
from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.settings.episodes import EpisodeSettings
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

# An episode yields what it needs next, and is sent the sample, or the call's result or `Failure`.
Play = Generator[SampleRequest | UserCall | Waiting, Any, Trajectory]


@dataclass(eq=False)
class Rollout:
    """One episode that is to be played."""

    way: "Way"
    row: int
    request: SampleRequest  # of the row's prompt; each turn's is made from it
    sampling: SamplingParams
    sampler: Sampler
    closer: UserCall | None = None  # a way may set it, and it is called however the episode ends


class Way:
    """The base of the ways to play the rows of one table."""

    has_turns = True  # an episode may have several, with users' code between them
    in_lock_step = False  # each turn of all episodes is one batch, so nothing depends on timing
    at_once = sys.maxsize  # the most episodes that may be under way

    def play(self, rollout: Rollout) -> Play:
        """Play one episode. One that fails has a `failure` note, and no reward."""
        raise NotImplementedError


class OneTurn(Way):
    """An episode is one completion of the row's prompt."""

    has_turns = False
    in_lock_step = True

    def __init__(self, table: Table) -> None:
        self._table = table

    def play(self, rollout: Rollout) -> Play:
        trajectory: Trajectory = yield rollout.request
        trajectory.prompt = self._table.rows[rollout.row]["prompt"]
        return trajectory


class Limits:
    """The most turns of an episode, and the most tokens in one of its contexts."""

    def __init__(self, settings: EpisodeSettings, codec: Codec) -> None:
        self.turns = settings.max_turns
        self._tokens = codec.context_limit(settings.max_episode_tokens)
        self._codec = codec
        self._named: set[str] = set()

    def leave_room(self, context: TurnContext, rollout: Rollout) -> bool:
        """Check whether a whole reply fits after a context."""
        return len(context.ids) + rollout.sampling.max_new_tokens <= self._tokens

    def refuse(self, source: str, content: Text) -> bool:
        """Check whether `content` alone overfills a context. Each source is warned of once."""
        if not isinstance(content, str):  # each message takes a token, as its line's end does
            parts = (message.get("content", "") for message in content)
            content = "\n".join(
                x if isinstance(x, str) else json.dumps(x, default=str) for x in parts
            )
        limit = min(self._tokens, MOST_TOKENS)
        if not exceeds(self._codec, content, limit):
            return False
        if source not in self._named:
            self._named.add(source)
            log.warning(
                "%s returned %s characters, and a whole episode holds only %s tokens. An episode "
                "ends at such a result. Return less, such as the first page.",
                source,
                f"{len(content):,}",
                f"{limit:,}",
            )
        return True
