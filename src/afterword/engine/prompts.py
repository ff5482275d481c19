"""Turn what `Engine.sample` is given into ids, and carry a trajectory through several turns."""

from collections.abc import Sequence
from dataclasses import replace
from operator import index as as_int

from afterword.chat.codec import Codec, Ids
from afterword.chat.context import TurnContext
from afterword.chat.joining import grown, joined
from afterword.chat.messages import Chat, Message, normalised
from afterword.chat.pictures.parts import in_parts
from afterword.chat.pictures.picture import PictureToken
from afterword.chat.renderer import Renderer
from afterword.data.prompts import as_prompt
from afterword.errors import UsageError
from afterword.settings.data import DataSettings
from afterword.trajectory import Trajectory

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
        if start.response_ids and start.temperature != sample.temperature:
            raise UsageError(f"Continue a trajectory at its own temperature, {start.temperature}.")
        reply = {"role": "assistant", "content": sample.completion}
        return replace(
            _detached(joined([sample], onto=start)),
            temperature=sample.temperature,
            version=start.version if start.response_ids else sample.version,
            completion=sample.completion,
            messages=[] if isinstance(start.prompt, str) else [*start.messages, reply],
        )

    def observed(self, trajectory: Trajectory, observation: str | list[Message]) -> Trajectory:
        """Add what follows a reply: text as it is, or messages as the chat template writes them."""
        messages, earlier = trajectory.messages, []
        if not isinstance(trajectory.prompt, str):
            if not messages or messages[-1]["role"] != "assistant":
                raise UsageError("In a chat, give all that follows a reply in one call of observe.")
            earlier = normalised([*trajectory.prompt, *messages[:-1]], "The trajectory")
        ending = self.codec.ending(trajectory.response_ids)
        said = self.codec.decode(trajectory.response_ids).removesuffix(ending)
        before = TurnContext(self.renderer, Chat(earlier), text="", only_grows=True)
        after = before.after(said, ending, observation)
        row = grown(trajectory.rows[-1], after.ids, is_action=False)
        messages = [*messages, *map(in_parts, after.chat.messages[len(earlier) + 1 :])]
        return _detached(replace(trajectory, **row._asdict(), messages=messages))


def _detached(trajectory: Trajectory) -> Trajectory:
    """Copy what a caller may edit, so that a trajectory shares none of it with its start."""
    return replace(
        trajectory,
        is_action=() if all(trajectory.is_action) else trajectory.is_action,
        reward_parts=dict(trajectory.reward_parts),
        notes=dict(trajectory.notes),
    )


def _as_ids(prompt: Sequence[object]) -> Ids:
    """Return a prompt's ids, or none if it is text or messages."""
    try:
        return tuple(x if type(x) is PictureToken else as_int(x) for x in prompt)  # type: ignore[arg-type]
    except TypeError:
        return ()
