"""Turn what `Engine.sample` is given into ids, and carry a trajectory through several turns."""

from collections.abc import Sequence
from dataclasses import replace
from operator import index as as_int

from afterword._support.cells import checked_text
from afterword.chat.codec import Codec, Ids
from afterword.chat.messages import Chat, Message, checked_messages, normalised
from afterword.chat.renderer import Renderer
from afterword.chat.template import MARK
from afterword.data.prompts import as_prompt
from afterword.errors import UsageError
from afterword.settings.data import DataSettings
from afterword.trajectory import Trajectory, Turn

Prompt = str | list[Message] | Sequence[int] | Trajectory


class Prompter:
    """An engine's way of making prompts."""

    def __init__(self, codec: Codec, settings: DataSettings) -> None:
        self.codec, self.settings = codec, settings
        self.renderer = Renderer(codec, settings.chat_template_kwargs)

    def start(self, prompt: Prompt, index: int) -> Trajectory:
        """Return the trajectory that a prompt's samples continue. A new one has no response."""
        if isinstance(prompt, Trajectory):
            return prompt
        where, ids = f"Prompt {index}", _as_ids(prompt)
        if ids:
            return Trajectory(prompt_ids=ids, response_ids=(), group=index, row=index)
        content = as_prompt(prompt, self.settings, where)
        chat = content if isinstance(content, str) else Chat(normalised(content, where), {}, where)
        (ids,) = self.renderer.encode([self.renderer.prompt(chat)])
        return Trajectory(prompt_ids=ids, response_ids=(), group=index, row=index, prompt=content)

    def extended(self, start: Trajectory, sample: Trajectory) -> Trajectory:
        """Add a sample to the trajectory that it was drawn after. No id is encoded again."""
        begun, count = len(start.response_ids), len(sample.response_ids)
        if begun and start.temperature != sample.temperature:
            raise UsageError(f"Continue a trajectory at its own temperature, {start.temperature}.")
        turn = Turn(len(start.earlier), begun, begun + count, sample.completion, sample.finish)
        reply = {"role": "assistant", "content": sample.completion}
        return replace(
            _appended(start, sample.response_ids, is_action=True),
            finish=sample.finish,
            sampler_logprobs=start.sampler_logprobs + sample.sampler_logprobs,
            sampler_entropies=start.sampler_entropies + sample.sampler_entropies,
            sampler_versions=start.sampler_versions + sample.sampler_versions,
            temperature=sample.temperature,
            version=start.version if begun else sample.version,
            prefilled=start.prefilled + sample.prefilled,
            completion=sample.completion,
            turns=(*start.turns, turn),
            messages=[] if isinstance(start.prompt, str) else [*start.messages, reply],
        )

    def observed(self, trajectory: Trajectory, observation: str | list[Message]) -> Trajectory:
        """Add what follows a reply: text as it is, or messages as the chat template writes them."""
        where, messages = "The observation", trajectory.messages
        if isinstance(trajectory.prompt, str):
            if not isinstance(observation, str):
                raise UsageError("This trajectory is no chat, so its observation must be text.")
            text = checked_text(observation, where)
        else:
            if not messages or messages[-1]["role"] != "assistant":
                raise UsageError("In a chat, give all that follows a reply in one call of observe.")
            if isinstance(observation, str):
                observation = [{"role": "user", "content": observation}]
            new = checked_messages(observation, where)
            marked = [*trajectory.prompt, *messages[:-1], {"role": "assistant", "content": MARK}]
            chat = Chat(normalised([*marked, *new], where), {}, where)
            has_ended = trajectory.response_ids[-1] in self.codec.eos_ids
            text, messages = self.renderer.after_mark(chat, False, has_ended), [*messages, *new]
        (ids,) = self.codec.encode_after([(self.codec.decode(trajectory.response_ids), text)])
        return replace(_appended(trajectory, ids, is_action=False), messages=messages)


def _appended(trajectory: Trajectory, ids: Ids, is_action: bool) -> Trajectory:
    earlier = trajectory.is_action or (True,) * len(trajectory.response_ids)
    flags = earlier + (is_action,) * len(ids)
    return replace(
        trajectory,
        response_ids=trajectory.response_ids + ids,
        is_action=() if all(flags) else flags,
        reward_parts=dict(trajectory.reward_parts),
        notes=dict(trajectory.notes),
    )


def _as_ids(prompt: Sequence[object]) -> Ids:
    """Return a prompt's ids, or none if it is text or messages."""
    try:
        return tuple(map(as_int, prompt))  # type: ignore[arg-type]
    except TypeError:
        return ()
