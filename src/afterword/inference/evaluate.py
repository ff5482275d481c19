"""`evaluate`: score a model, alone or against another."""

import gc
import logging
from collections.abc import Iterator
from typing import Unpack

from afterword._support.generators import kept_generators
from afterword._support.json_types import JsonObject
from afterword.data.prompts import PromptTable, with_prompts
from afterword.data.table import read_table
from afterword.errors import UsageError
from afterword.inference import statistics
from afterword.inference.collecting import sample_rounds, tasks
from afterword.inference.decoding import OpenedModel, check_one_guidance
from afterword.inference.memory_evaluation import evaluate_memory
from afterword.inference.remote.task import check_served, server_task, without_unmeasured
from afterword.inference.saved_samples import SavedSamples
from afterword.inference.settings import EvalSettings
from afterword.keywords import EvalKeywords
from afterword.methods.memory.networks import Memory
from afterword.model.backends.choose import choose_device
from afterword.model.io.loading import load_tokenizer
from afterword.rewards.scorer import Rewards, Scorer
from afterword.rewards.workers import closing_workers
from afterword.rollouts.evaluation import as_checked, evaluation_metrics
from afterword.rollouts.summary import Metrics
from afterword.rollouts.task import Task
from afterword.runs.prompting import prompting_of, with_prompting, with_run_prompting
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

_OF_THE_OTHER = (
    "reward/mean",
    "reward/interval",
    "reward/unscored",
    "reward/failed",
    "check/mean",
    "check/interval",
    "episodes/failed",
    "length/mean",
)


@kept_generators()
@closing_workers()
def evaluate(**settings: Unpack[EvalKeywords]) -> JsonObject:
    """Score `model` on `data` with `reward`. Returns `reward/mean`, its 95% interval, and more.

    `samples` adds `pass@K`, and `against` adds `difference` and `difference/interval`.
    """
    given = EvalSettings.parse(settings)
    check_one_guidance(given.guided)
    (result,) = stream_evaluations(given)
    return result


def stream_evaluations(given: EvalSettings) -> Iterator[Metrics]:
    """Yield the evaluation's metrics, once for each guidance."""
    if not given.remote.url and Memory.saved_with(given.policy.model):
        for name in filter(given.was_given, ("against", "save_samples")):
            raise UsageError(f"{name} would be ignored: it needs a model without memory.")
        yield evaluate_memory(with_run_prompting(given))
        return
    if given.memory_control:
        raise UsageError(
            "memory_control would be ignored: the model must be a memory run's folder."
        )
    given, other = _both_models(given)
    rows = read_table(given.inputs.data, given.inputs.header)
    device, episodes = choose_device(given.policy.device), given.episodes
    rewards = Rewards(given.rewards, device, not episodes.pays, episodes.has_factory)
    table = with_prompts(rows, given.inputs, given.episodes.writes_prompts)
    scorers = rewards.scorer(table), rewards.checker(table)
    saved = SavedSamples(given.save_samples, given.inputs.data) if given.save_samples else None
    theirs = None
    if other is not None:
        # A wrong name is refused before the other model is scored.
        if given.remote.url:
            check_served(given, table)
        else:
            load_tokenizer(given.policy)
        is_alike = (other.inputs.chat, other.inputs.system_prompt) == (
            given.inputs.chat,
            given.inputs.system_prompt,
        )
        their_table = (
            table if is_alike else with_prompts(rows, other.inputs, other.episodes.writes_prompts)
        )
        their_scorers = (
            scorers if is_alike else (rewards.scorer(their_table), rewards.checker(their_table))
        )
        ((_, theirs),) = _sample(other, their_table, their_scorers, saved)
        gc.collect()  # so that the two models are never in memory together
    for label, ours in _sample(given, table, scorers, saved):
        comparison = {} if theirs is None else _comparison(ours, theirs, given)
        metrics = label | evaluation_metrics(ours) | _passes(ours, given) | comparison
        yield without_unmeasured(metrics) if given.remote.url else metrics


def _both_models(given: EvalSettings) -> tuple[EvalSettings, EvalSettings | None]:
    """Return the settings of the model, and of any that it is compared with.

    Each is prompted as its run was. One that no run made, such as a base, is prompted as the other.
    """
    ours = None if given.remote.url else prompting_of(given.policy.model)
    theirs = prompting_of(given.against)
    own = with_prompting(given, theirs if ours is None else ours)
    if given.against is None:
        return own, None
    other = with_prompting(given, ours if theirs is None else theirs)
    return own, other.replace(model=given.against, guidance=None, url=None)


def _sample(
    given: EvalSettings,
    table: PromptTable,
    scorers: tuple[Scorer, Scorer | None],
    saved: SavedSamples | None,
) -> Iterator[tuple[Metrics, list[Trajectory]]]:
    """Load a model, and yield its scored samples for each guidance, with a label that names it."""

    def sampled(task: Task, label: Metrics) -> tuple[Metrics, list[Trajectory]]:
        task.checker = scorers[1]
        trajectories = []
        for part in sample_rounds(task, given.policy.seed):
            trajectories += part
            if saved:
                saved.add({"model": given.policy.name} | label, part)
        return label, trajectories

    if given.remote.url:
        with server_task(given, table, scorers[0]) as task:
            result = sampled(task, {})
        yield result
        return
    for guidance, task in tasks(given, table, scorers[0], OpenedModel(given.policy)):
        yield sampled(task, {} if guidance is None else {"guidance": guidance})


def _passes(trajectories: list[Trajectory], given: EvalSettings) -> Metrics:
    if not given.was_given("samples"):
        return {}
    rewards = statistics.rewards_by_row(trajectories)
    return statistics.pass_metrics(rewards, given.samples, given.pass_reward)


def _comparison(ours: list[Trajectory], theirs: list[Trajectory], given: EvalSettings) -> Metrics:
    """Compare two models' samples row by row, and add the other's own figures."""
    metrics = statistics.paired_difference(*map(statistics.rewards_by_row, (ours, theirs)))
    rows = len({x.row for x in ours + theirs})
    if unpaired := rows - metrics["difference/prompts"]:
        log.warning(
            "The difference leaves out %d of %d prompts, on which a model has no score.",
            unpaired,
            rows,
        )
    if given.rewards.eval_reward:
        checks = (statistics.rewards_by_row(as_checked(x)) for x in (ours, theirs))
        metrics |= {f"check/{k}": x for k, x in statistics.paired_difference(*checks).items()}
    own = evaluation_metrics(theirs)
    shown = {name: own[name] for name in _OF_THE_OTHER if name in own} | _passes(theirs, given)
    return metrics | {f"against/{name}": value for name, value in shown.items()}
