"""Dialogues as ids. Every turn is encoded, and checked for length, before anything is sampled."""

from dataclasses import dataclass

from afterword.chat.codec import Ids
from afterword.errors import UsageError
from afterword.methods.memory.dialogues import Dialogue, DialogueTurn
from afterword.methods.memory.policy import MemoryPolicy
from afterword.settings.sampling import SamplingSettings


@dataclass(frozen=True)
class Line:
    """One turn as token ids. A script is a dialogue's lines."""

    turn: DialogueTurn
    prompt_ids: Ids
    answer_ids: Ids  # the data's own
    mode: str  # of the `memory` reward

    @property
    def ids(self) -> Ids:
        return self.prompt_ids + self.answer_ids


Script = list[Line]


def encode_scripts(
    dialogues: list[Dialogue],
    memory_policy: MemoryPolicy,
    settings: SamplingSettings,
    long_range: bool = False,
) -> list[Script]:
    """Encode each dialogue, and refuse any turn that is too long."""
    exchanges = [
        memory_policy.exchange(turn.query, turn.answer, x.system, turn.where, x.arguments)
        for x in dialogues
        for turn in x.turns
    ]
    ids = iter(memory_policy.ids(exchanges))
    scripts = []
    for dialogue in dialogues:
        scored = [turn.index for turn in dialogue.turns if turn.is_scored]
        modes = {scored[0]: "negative"} | {scored[-1]: "long-range"} if long_range else {}
        script = [Line(x, *next(ids), modes.get(x.index, "standard")) for x in dialogue.turns]
        for line in script:
            _check_length(line, memory_policy.policy.codec.context_limit(), settings)
        scripts.append(script)
    return scripts


def _check_length(line: Line, context: int, settings: SamplingSettings) -> None:
    query, where = len(line.prompt_ids), line.turn.where
    if query > (settings.max_prompt_tokens or query):
        raise UsageError(f"{where} has a query of {query} tokens. Raise max_prompt_tokens.")
    if len(line.ids) > context:
        raise UsageError(
            f"{where} has {len(line.ids)} tokens, and the model's context is {context}. "
            "Split it into several turns."
        )
    if line.turn.is_scored and query + settings.max_new_tokens > context:
        raise UsageError(
            f"{where} has a query of {query} tokens, which leaves {context - query} of the "
            "model's context for its answer. Lower max_new_tokens."
        )
