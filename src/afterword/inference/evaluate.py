"""`evaluate`: score a model, alone or against another."""

import gc
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple, Unpack

from afterword._support.generators import kept_generators
from afterword._support.json_types import JsonObject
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
from afterword.rewards.shared import SharedByRewards
from afterword.rewards.workers import closing_workers
from afterword.rollouts.evaluation import as_checked, evaluation_metrics
from afterword.rollouts.scored_table import ScoredTable, scored_table
from afterword.rollouts.summary import Metrics
from afterword.rollouts.task import Task
from afterword.rollouts.task_metrics import combined
from afterword.runs.prompting import prompting_of, with_prompting, with_run_prompting
from afterword.settings.tasks import TaskSpec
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

Samples = dict[str, list[Trajectory]]  # by the task's name


class _Test(NamedTuple):
    """One task on which a model is scored."""

    spec: TaskSpec[EvalSettings]
    scored: ScoredTable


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
        for name in filter(given.was_given, ("against", "save_samples", "tasks")):
            raise UsageError(f"{name} would be ignored: it needs a model without memory.")
        yield evaluate_memory(with_run_prompting(given))
        return
    if given.memory_control:
        raise UsageError(
            "memory_control would be ignored: the model must be a memory run's folder."
        )
    given, other = _both_models(given)
    shared = SharedByRewards(choose_device(given.policy.device), given.rewards.reward_workers)
    tests = [_test(spec, shared) for spec in given.by_task()]
    shared.check_workers_are_used()
    sources = [test.spec.settings.inputs.data for test in tests]
    saved = SavedSamples(given.save_samples, *sources) if given.save_samples else None
    theirs: Samples = {}
    if other is not None:
        # A wrong name is refused before the other model is scored.
        if given.remote.url:
            check_served(tests[0].spec.settings, tests[0].scored.table)
        else:
            load_tokenizer(given.policy)
        pairs = zip(other.by_task(), tests, strict=True)
        ((_, theirs),) = _sample(other, [_their_test(*pair, shared) for pair in pairs], saved)
        gc.collect()  # so that the two models are never in memory together
    weights = {test.spec.name: test.spec.weight for test in tests}
    for label, ours in _sample(given, tests, saved):
        evaluations = {name: _metrics(x, theirs.get(name), given) for name, x in ours.items()}
        yield label | combined(evaluations, weights)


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


def _test(spec: TaskSpec[EvalSettings], shared: SharedByRewards) -> _Test:
    inputs = spec.settings.inputs
    with spec.named_in_errors():
        rows = read_table(inputs.data, inputs.header, spec.table_name("data"))
        return _Test(spec, scored_table(rows, spec.settings, shared, is_held_out=True))


def _their_test(spec: TaskSpec[EvalSettings], ours: _Test, shared: SharedByRewards) -> _Test:
    """Give the other model the same rows, with prompts of its own if it makes them differently."""
    inputs, our_inputs = spec.settings.inputs, ours.spec.settings.inputs
    if (inputs.chat, inputs.system_prompt) == (our_inputs.chat, our_inputs.system_prompt):
        return _Test(spec, ours.scored)
    with spec.named_in_errors():
        rows = ours.scored.table.source
        return _Test(spec, scored_table(rows, spec.settings, shared, is_held_out=True))


def _sample(
    given: EvalSettings, tests: list[_Test], saved: SavedSamples | None
) -> Iterator[tuple[Metrics, Samples]]:
    """Load a model, and yield its scored samples for each guidance, with a label that names it."""
    opened = None if given.remote.url else OpenedModel(given.policy)
    with ExitStack() as stack:  # which closes the clients of a server
        for guided in zip(*(_tasks(test, opened, stack) for test in tests), strict=True):
            guidance = guided[0][0]
            label = {} if guidance is None else {"guidance": guidance}
            samples: Samples = {task.name: [] for _, task in guided}
            for _, task in guided:
                for part in sample_rounds(task, given.policy.seed):
                    samples[task.name] += part
                    if saved:
                        saved.add({"model": given.policy.name} | label, part)
            yield label, samples


def _tasks(
    test: _Test, opened: OpenedModel | None, stack: ExitStack
) -> Iterator[tuple[float | None, Task]]:
    """Yield a test's task for each guidance. With no model opened, a server is asked."""
    settings, (table, scorer, checker) = test.spec.settings, test.scored
    with test.spec.named_in_errors():
        made: Iterable[tuple[float | None, Task]]
        if opened:
            made = tasks(settings, table, scorer, opened)
        else:
            made = [(None, stack.enter_context(server_task(settings, table, scorer)))]
        for guidance, task in made:
            task.name, task.checker = test.spec.name, checker
            yield guidance, task


def _metrics(
    ours: list[Trajectory], theirs: list[Trajectory] | None, given: EvalSettings
) -> Metrics:
    comparison = {} if theirs is None else _comparison(ours, theirs, given)
    metrics = evaluation_metrics(ours) | _passes(ours, given) | comparison
    return without_unmeasured(metrics) if given.remote.url else metrics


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
    if ours[0].check_parts:
        checks = (statistics.rewards_by_row(as_checked(x)) for x in (ours, theirs))
        metrics |= {f"check/{k}": x for k, x in statistics.paired_difference(*checks).items()}
    own = evaluation_metrics(theirs)
    shown = {name: own[name] for name in _OF_THE_OTHER if name in own} | _passes(theirs, given)
    return metrics | {f"against/{name}": value for name, value in shown.items()}
