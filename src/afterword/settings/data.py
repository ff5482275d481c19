"""The settings that say where the data is, which columns to read, and how prompts are made."""

from typing import Annotated, Any

from pydantic import Json

from afterword.settings.base import Settings, needs
from afterword.settings.sources import DataSource, may_have_header, names_in
from afterword.settings.types import MAY_CHANGE, PATH, Column

# A run's way of making prompts, which goes with its model to every command that uses it.
PROMPTING = ("chat", "system_prompt", "chat_template_kwargs", "stop")


class DataSettings(Settings):
    """The rows, and how each becomes a prompt."""

    title = "Data"

    data: Annotated[DataSource, MAY_CHANGE, PATH] = None
    """JSON Lines, JSON, CSV, TSV, Parquet or text files; a FOLDER[@SPLIT] of them; or a Hub data
    set as OWNER/NAME[:CONFIG][@SPLIT]."""
    header: Annotated[bool | None, MAY_CHANGE] = None
    """Whether a CSV or TSV file starts with column names. Needed where it does not show that."""
    prompt_column: Column | None = None
    """The prompts' column: a name, or a position from 0. By default `prompt`, `instruction`,
    or a whole chat without its last reply."""
    chat: bool = False
    """Wrap plain prompts as user messages, in the model's chat template."""
    system_prompt: str | None = None
    """A system message for chat prompts that have none."""
    chat_template_kwargs: dict[str, Any] | Json[dict[str, Any]] = {}
    """Arguments for the chat template, as JSON: {"enable_thinking": false}."""

    def unused_header(self, *others: object) -> dict[str, str]:
        """Say whether `header` is without effect on the data and on these other sources."""
        names = [name for source in (self.data, *others) for name in names_in(source)]
        has_header = self.header is None or any(map(may_have_header, names))
        return needs(has_header, "a CSV, TSV or text file", "header")


class ScoredColumns(Settings):
    """The columns of written samples."""

    title = "Offline training (ilql, sft)"

    text_column: Column | None = None
    """The samples' column. By default `text`, `completion`, `messages`, `conversations`,
    `input_ids`, `output` or `response`."""
    reward_column: Column | None = None
    """The scores' column. By default `reward`, `score` or `label`."""


class PairColumns(Settings):
    """The columns of preference pairs."""

    title = "Preference pairs (dpo, reward_model)"

    chosen_column: Column | None = None
    """The preferred replies' column. By default `chosen`."""
    rejected_column: Column | None = None
    """The other replies' column. By default `rejected`."""


class PreviewSettings(Settings):
    """The settings of `afterword data`."""

    required, without = ("data",), ("chat_template_kwargs",)

    inputs: DataSettings
    scored: ScoredColumns
    pairs: PairColumns

    def unused(self) -> dict[str, str]:
        return self.inputs.unused_header()
