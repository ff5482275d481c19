"""Build the task that plays a table's rows against a server."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import cast

from afterword.chat.thinking import Thinking
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.inference.remote.client import ServerClient
from afterword.inference.remote.way import ServerWay
from afterword.inference.settings import EvalSettings
from afterword.rewards.scorer import Scorer
from afterword.rollouts.prompts import EncodedPrompt, check_plain_prompts
from afterword.rollouts.summary import Metrics
from afterword.rollouts.task import Task
from afterword.sampling.interface import Sampler, SamplingParams

log = logging.getLogger(__name__)

# These metrics are made from ids or logits, which a server does not give.
_UNMEASURED = ("entropy", "repetition", "tokens/prefilled", "turns/forked")


@contextmanager
def server_task(given: EvalSettings, table: PromptTable, scorer: Scorer) -> Iterator[Task]:
    """Yield the task, and then close its client."""
    assert given.remote.url
    _refuse_pictures(table)
    check_plain_prompts(table, given.inputs)
    if given.inputs.chat_template_kwargs:  # from the run that it is compared with
        log.warning(
            "The run's chat_template_kwargs cannot be sent, so the server's template must set "
            "them, as that of `export --ollama` does."
        )
    prompts = [EncodedPrompt(index, ()) for index in range(len(table.rows))]
    sampling = SamplingParams.of(given.sampling)
    thinking = _ThinkingInText(None, given.thinking.think_tags)
    with closing(ServerClient(given.remote.url)) as client:
        way = ServerWay(given, table, client)
        waiter = cast(Sampler, client)  # the way sends the requests, and the driver only waits
        yield Task(table, prompts, way, waiter, sampling, given.samples, thinking, scorer)


def _refuse_pictures(table: PromptTable) -> None:
    if table.has_pictures:
        raise UsageError(
            f"{table.name} has pictures, and nothing shows whether a server sees them. Leave out "
            "--url, and give the model's files."
        )


def check_served(given: EvalSettings, table: PromptTable) -> None:
    """Ask for one token, so that a wrong URL, key or name shows before any long work."""
    assert given.remote.url
    _refuse_pictures(table)
    with closing(ServerClient(given.remote.url)) as client:
        fields = ServerWay(given, table, client).fields(0, [], seed=0) | {"max_tokens": 1}
        client.ask(fields, table.where(0)).result()


def without_unmeasured(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if name not in _UNMEASURED}


class _ThinkingInText(Thinking):
    """Finds thinking in replies alone, as the prompt's ids are the server's."""

    def _decode(self, ids: Sequence[int]) -> str:
        return ""
