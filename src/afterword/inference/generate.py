"""`generate`: complete prompts."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import Unpack

from afterword._support.generators import kept_generators
from afterword._support.json_types import JsonObject
from afterword.data.prompts import with_prompts
from afterword.data.table import read_table
from afterword.errors import UsageError
from afterword.inference.collecting import sample_rounds, tasks
from afterword.inference.decoding import OpenedModel, check_one_guidance
from afterword.inference.settings import GenerateSettings
from afterword.keywords import GenerateKeywords

log = logging.getLogger(__name__)


@kept_generators()
def generate(**settings: Unpack[GenerateKeywords]) -> list[JsonObject]:
    """Complete `prompt`, or each row of `data`. A result has `prompt`, `completion`, `finish`."""
    return list(stream_completions(GenerateSettings.parse(settings)))


def stream_completions(
    given: GenerateSettings, opened: OpenedModel | None = None
) -> Iterator[JsonObject]:
    """Yield each prompt's completions as they are sampled."""
    if (given.prompt is None) == (given.inputs.data is None):
        raise UsageError("Give either --prompt or --data.")
    opened = opened or OpenedModel(given.policy)
    given = opened.with_prompting(given)
    source = given.inputs.data if given.prompt is None else given.prompt
    if given.prompt and isinstance(given.prompt[0], dict):  # one conversation
        source = [given.prompt]
    table = with_prompts(read_table(source, given.inputs.header), given.inputs)
    check_one_guidance(given.guided)
    for _, task in tasks(given, table, None, opened):
        is_silent = True
        for trajectory in chain.from_iterable(sample_rounds(task, given.policy.seed)):
            prompt, completion = trajectory.prompt, trajectory.completion
            is_silent = is_silent and isinstance(prompt, str) and not completion.strip()
            yield {"prompt": prompt, "completion": completion, "finish": trajectory.finish}
        if is_silent and task.thinking.tokenizer.chat_template:
            log.warning("Every completion is empty. The model has a chat template: try --chat.")
