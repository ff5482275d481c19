"""Sample a table's prompts from a loaded model, for `evaluate` and `generate`."""

from collections.abc import Iterator

from afterword._support.terminal import progress_bar
from afterword.chat.renderer import Renderer
from afterword.chat.thinking import Thinking
from afterword.data.prompts import PromptTable
from afterword.inference.decoding import OpenedModel
from afterword.inference.settings import EvalSettings, GenerateSettings
from afterword.model.pictures import allow_pictures
from afterword.rewards.scorer import Scorer
from afterword.rollouts.episodes.way import OneTurn
from afterword.rollouts.evaluation import sample_all
from afterword.rollouts.prompts import check_plain_prompts, encode_prompts, encode_task
from afterword.rollouts.task import Task, way_of
from afterword.sampling.sampler import PolicySampler
from afterword.trajectory import Trajectory


def tasks(
    given: EvalSettings | GenerateSettings,
    table: PromptTable,
    scorer: Scorer | None,
    opened: OpenedModel,
) -> Iterator[tuple[float | None, Task]]:
    """Yield a task for each guidance, or just one for a model without Q heads."""
    samplings, codec = list(opened.samplings(given.sampling, given.guided)), opened.policy.codec
    if table.has_pictures or (isinstance(given, EvalSettings) and given.episodes.has_turns):
        allow_pictures(opened.policy, are_certain=table.has_pictures)
    if isinstance(given, EvalSettings):
        prompts = encode_task(table, codec, given)
        way = way_of(given, table, codec)
        thinking = Thinking(codec.tokenizer, given.thinking.think_tags)
    else:
        check_plain_prompts(table, given.inputs)
        renderer = Renderer(codec, given.inputs.chat_template_kwargs)
        prompts = encode_prompts(table, renderer, given.sampling)
        way = OneTurn(table)
        thinking = Thinking(codec.tokenizer)
    sampler = PolicySampler(opened.policy)
    for guidance, drawn in samplings:
        yield guidance, Task(table, prompts, way, sampler, drawn, given.samples, thinking, scorer)


def sample_rounds(task: Task, seed: int) -> Iterator[list[Trajectory]]:
    """Yield all of a task's samples a round at a time, under a progress bar."""
    with progress_bar() as bar:
        total = len(task.prompts) * task.group_size
        row = bar.add_task("sampling", total=total, status="")
        for trajectories in sample_all(task, seed):
            bar.advance(row, len(trajectories))
            bar.stop()  # so that printed lines do not land inside it
            yield trajectories
            bar.start()
