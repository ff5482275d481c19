"""Sample a table's prompts from a loaded model, for `evaluate` and `generate`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from afterword._support.terminal import progress_bar
from afterword.data.prompts import PromptTable
from afterword.inference.decoding import Decoder
from afterword.inference.settings import EvalSettings, GenerateSettings
from afterword.rewards.scorer import Scorer
from afterword.rollouts.collector import Collector, episodes_of
from afterword.rollouts.evaluation import sample_all
from afterword.rollouts.prompts import encode_prompts
from afterword.rollouts.thinking import Thinking
from afterword.runs.folder import RunFolder
from afterword.sampling.sampler import PolicySampler
from afterword.settings.reward import THINK_TAGS
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)


def collectors(
    given: EvalSettings | GenerateSettings,
    table: PromptTable,
    scorer: Scorer | None,
    decoder: Decoder,
) -> Iterator[tuple[float | None, Collector]]:
    """Yield a collector for each guidance, or just one for a model without Q heads."""
    samplings, policy = list(decoder.samplings(given)), decoder.policy
    if "chat" not in given.model_fields_set and _was_trained_on_chats(given.model, table):
        log.warning(
            "%s was trained on chats, and these prompts are plain text, after which it may write "
            "nothing. Give --chat.",
            given.model,
        )
    prompts = encode_prompts(table, policy.codec, given)
    thinking = Thinking(policy.codec.tokenizer, getattr(given, "think_tags", THINK_TAGS))
    collector = Collector(
        table, prompts, PolicySampler(policy), samplings[0][1], given.samples, thinking, scorer
    )
    if isinstance(given, EvalSettings):
        collector.episodes = episodes_of(given, table, policy.codec)
    for guidance, sampling in samplings:
        yield guidance, replace(collector, sampling=sampling)


def _was_trained_on_chats(model: Any, table: PromptTable) -> bool:
    """Say whether plain prompts go to a run, or its `model/`, that was trained with --chat."""
    if not isinstance(model, str) or not any(isinstance(x, str) for x in table.contents):
        return False
    folder = Path(model).expanduser()
    run = RunFolder(folder.parent if folder.name in ("model", "adapter") else folder)
    return bool((run.config() or {}).get("chat"))


def sample_rounds(collector: Collector, seed: int) -> Iterator[list[Trajectory]]:
    """Yield all of a collector's samples a round at a time, under a progress bar."""
    with progress_bar() as bar:
        total = len(collector.prompts) * collector.group_size
        task = bar.add_task("sampling", total=total, status="")
        for trajectories in sample_all(collector, seed):
            bar.advance(task, len(trajectories))
            bar.stop()  # so that printed lines do not land inside it
            yield trajectories
            bar.start()
