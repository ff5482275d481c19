"""`evaluate` and `generate`: using a model without training it."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from afterword._support.generators import kept_generators
from afterword._support.terminal import progress_bar
from afterword.data.prompts import PromptTable, with_prompts
from afterword.data.table import read_table
from afterword.errors import UsageError
from afterword.inference.decoding import Decoder, check_one_guidance
from afterword.inference.settings import EvalSettings, GenerateSettings
from afterword.methods.memory.evaluation import evaluate_memory
from afterword.methods.memory.networks import Memory
from afterword.model.backends.choose import choose_device
from afterword.rewards.scorer import Rewards, Scorer
from afterword.rewards.workers import closing_workers
from afterword.rollouts.collector import Collector, episodes_of
from afterword.rollouts.evaluation import evaluation_metrics, sample_all
from afterword.rollouts.prompts import encode_prompts
from afterword.rollouts.thinking import Thinking
from afterword.runs.folder import RunFolder
from afterword.sampling.sampler import PolicySampler
from afterword.settings.reward import THINK_TAGS
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)


@kept_generators()
@closing_workers()
def evaluate(**settings: Any) -> dict[str, Any]:
    """Score `model` on `data` with `reward`. Returns `reward/mean`, its 95% interval, and more."""
    given = EvalSettings.parse(settings)
    check_one_guidance(given)
    (result,) = stream_evaluations(given)
    return result


def stream_evaluations(given: EvalSettings) -> Iterator[dict[str, Any]]:
    """Yield the evaluation's metrics, once for each guidance."""
    if Memory.saved_with(given.model):
        yield evaluate_memory(given)
        return
    if given.memory_control:
        raise UsageError(
            "memory_control would be ignored: the model must be a memory run's folder."
        )
    table = with_prompts(read_table(given.data, given.header), given)
    scorer = Rewards(given, choose_device(given.device)).scorer(table)
    for guidance, collector in _collectors(given, table, scorer, Decoder(given)):
        label = {} if guidance is None else {"guidance": guidance}
        yield label | evaluation_metrics(list(_sample(collector, given.seed)))


@kept_generators()
def generate(**settings: Any) -> list[dict[str, Any]]:
    """Complete `prompt`, or each row of `data`. A result has `prompt`, `completion`, `finish`."""
    return list(stream_completions(GenerateSettings.parse(settings)))


def stream_completions(
    given: GenerateSettings, decoder: Decoder | None = None
) -> Iterator[dict[str, Any]]:
    """Yield each prompt's completions as they are sampled."""
    if (given.prompt is None) == (given.data is None):
        raise UsageError("Give either --prompt or --data.")
    source: Any = given.data if given.prompt is None else given.prompt
    if given.prompt and isinstance(given.prompt[0], dict):  # one conversation
        source = [given.prompt]
    table = with_prompts(read_table(source, given.header), given)
    check_one_guidance(given)
    for _, collector in _collectors(given, table, None, decoder or Decoder(given)):
        is_silent = True
        for trajectory in _sample(collector, given.seed):
            prompt, completion = trajectory.prompt, trajectory.completion
            is_silent = is_silent and isinstance(prompt, str) and not completion.strip()
            yield {"prompt": prompt, "completion": completion, "finish": trajectory.finish}
        if is_silent and collector.thinking.tokenizer.chat_template:
            log.warning("Every completion is empty. The model has a chat template: try --chat.")


def _collectors(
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


def _sample(collector: Collector, seed: int) -> Iterator[Trajectory]:
    with progress_bar() as bar:
        total = len(collector.prompts) * collector.group_size
        task = bar.add_task("sampling", total=total, status="")
        for trajectories in sample_all(collector, seed):
            bar.advance(task, len(trajectories))
            bar.stop()  # so that printed lines do not land inside it
            yield from trajectories
            bar.start()
