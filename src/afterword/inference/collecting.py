"""Sample a table's prompts from a loaded model, for `evaluate` and `generate`."""

from collections.abc import Iterator
from dataclasses import replace

from afterword._support.terminal import progress_bar
from afterword.chat.renderer import Renderer
from afterword.chat.thinking import Thinking
from afterword.data.prompts import PromptTable
from afterword.inference.decoding import OpenedModel
from afterword.inference.settings import EvalSettings, GenerateSettings
from afterword.rewards.scorer import Scorer
from afterword.rollouts.collector import Collector, episodes_of
from afterword.rollouts.evaluation import sample_all
from afterword.rollouts.prompts import check_plain_prompts, encode_prompts, encode_task
from afterword.sampling.sampler import PolicySampler
from afterword.settings.sampling import THINK_TAGS
from afterword.trajectory import Trajectory


def collectors(
    given: EvalSettings | GenerateSettings,
    table: PromptTable,
    scorer: Scorer | None,
    opened: OpenedModel,
) -> Iterator[tuple[float | None, Collector]]:
    """Yield a collector for each guidance, or just one for a model without Q heads."""
    samplings, codec = list(opened.samplings(given.sampling, given.guided)), opened.policy.codec
    if isinstance(given, EvalSettings):
        prompts, tags = encode_task(table, codec, given), given.thinking.think_tags
        episodes = episodes_of(given, table, codec)
    else:
        check_plain_prompts(table, given.inputs)
        renderer = Renderer(codec, given.inputs.chat_template_kwargs)
        prompts, tags, episodes = (
            encode_prompts(table, renderer, given.sampling),
            [*THINK_TAGS],
            None,
        )
    sampler, thinking = PolicySampler(opened.policy), Thinking(codec.tokenizer, tags)
    collector = Collector(table, prompts, sampler, samplings[0][1], given.samples, thinking, scorer)
    collector.episodes = episodes
    for guidance, sampling in samplings:
        yield guidance, replace(collector, sampling=sampling)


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
