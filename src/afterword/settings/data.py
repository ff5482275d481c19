"""The settings that say where the data is, and which columns to read."""

from afterword.settings.base import Column, Settings, Source


class FileSettings(Settings):
    """Data"""

    data: Source
    """A JSON Lines, JSON, CSV, TSV, Parquet or text file; a FOLDER[@SPLIT] of them; or a Hub data
    set as OWNER/NAME[:CONFIG][@SPLIT]."""
    header: bool | None = None
    """Whether a CSV or TSV file starts with column names. Needed where it does not show that."""
    system_prompt: str | None = None
    """A system message for chat prompts that have none."""


class DataSettings(FileSettings):
    """Data"""

    prompt_column: Column | None = None
    """The prompts' column: a name, or a position from 0. By default `prompt`, `instruction`,
    or a whole chat without its last reply."""
    chat: bool = False
    """Wrap plain prompts as user messages, in the model's chat template."""


class ScoredDataSettings(DataSettings):
    """Offline training (ilql, sft)"""

    text_column: Column | None = None
    """The samples' column. By default `text`, `completion`, `messages`, `conversations`,
    `input_ids`, `output` or `response`."""
    reward_column: Column | None = None
    """The scores' column. By default `reward`, `score` or `label`."""


class PairDataSettings(DataSettings):
    """Preference pairs (dpo, reward_model)"""

    chosen_column: Column | None = None
    """The preferred replies' column. By default `chosen`."""
    rejected_column: Column | None = None
    """The other replies' column. By default `rejected`."""


class PreviewSettings(ScoredDataSettings, PairDataSettings):
    """Data"""
