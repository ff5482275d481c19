"""What a call of `train` asks for."""

from dataclasses import dataclass
from typing import Any

from afterword.settings.config_file import Config
from afterword.settings.training import TrainSettings


@dataclass
class RunSpec:
    """The settings that a call of `train` asks for, and where each came from."""

    settings: TrainSettings
    given: set[str]  # the settings named in this call
    chosen: set[str]  # those that the user has set, now or before a resume
    stored: Config | None  # of the run that it resumes

    def config(self, in_effect: dict[str, Any]) -> Config:
        """Split the values in effect into the user's and the derived."""
        given = {name: x for name, x in in_effect.items() if name in self.chosen}
        return Config(given, {name: x for name, x in in_effect.items() if name not in given})
