"""`evaluate` and `generate`: using a model without training it."""

from collections.abc import Iterator
from typing import Any

from afterword.data.prompts import with_prompts
from afterword.data.table import Table, read_table
from afterword.errors import UsageError
from afterword.policy.loading import choose_device, load_policy, load_tokenizer
from afterword.policy.sampler import Sampling
from afterword.rewards.scorer import Rewards, Scorer
from afterword.rollouts.collector import Collector
from afterword.rollouts.evaluation import evaluation_metrics, sample_all
from afterword.rollouts.prompts import encode_prompts
from afterword.rollouts.thinking import Thinking
from afterword.runs.terminal import progress_bar
from afterword.settings.shared import THINK_TAGS, EvalSettings, GenerateSettings
from afterword.trajectory import Trajectory


def evaluate(**settings: Any) -> dict[str, Any]:
    """Score `model` on `data` with `reward`. Returns `reward/mean`, its 95% interval, and more."""
    given = EvalSettings.parse(settings)
    table = with_prompts(read_table(given.data, given.header), given)
    scorer = Rewards(given, choose_device(given.device)).scorer(table)
    return evaluation_metrics(list(_sample(given, table, scorer)))


def generate(**settings: Any) -> list[dict[str, Any]]:
    """Complete `prompt`, or each row of `data`. Each result has `prompt`, `completion`, `finish`."""
    return list(stream_completions(GenerateSettings.parse(settings)))


def stream_completions(given: GenerateSettings) -> Iterator[dict[str, Any]]:
    if (given.prompt is None) == (given.data is None):
        raise UsageError("Give either --prompt or --data.")
    source: Any = given.data if given.prompt is None else given.prompt
    if given.prompt and isinstance(given.prompt[0], dict):  # one conversation
        source = [given.prompt]
    table = with_prompts(read_table(source, given.header), given)
    for row in _sample(given, table, None):
        yield {"prompt": row.prompt, "completion": row.completion, "finish": row.finish}


def _sample(
    given: EvalSettings | GenerateSettings, table: Table, scorer: Scorer | None
) -> Iterator[Trajectory]:
    policy = load_policy(given, load_tokenizer(given))
    prompts = encode_prompts(table, policy.codec, given)
    sampling = Sampling(
        given.max_new_tokens, given.temperature, given.top_k, given.top_p, tuple(given.stop)
    )
    thinking = Thinking(policy.codec.tokenizer, getattr(given, "think_tags", THINK_TAGS))
    collector = Collector(table, prompts, policy, sampling, given.samples, thinking, scorer)
    with progress_bar() as bar:
        task = bar.add_task("sampling", total=len(prompts) * given.samples, status="")
        for rows in sample_all(collector, given.seed):
            bar.advance(task, len(rows))
            yield from rows
