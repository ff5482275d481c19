"""Read each stage's episodes."""

from collections.abc import Hashable
from typing import Any

from afterword.data.table import read_table
from afterword.errors import UsageError
from afterword.methods.memory.dialogues import Dialogue, read_dialogues
from afterword.methods.memory.policy import MemoryPolicy
from afterword.methods.memory.scripts import Script, encode_scripts
from afterword.methods.memory.settings import MemorySettings, StageSettings, source_key
from afterword.rewards.scorer import Rewards, Scorer


class StageData:
    """Each stage's episodes, read and checked against the rewards before the model is loaded."""

    def __init__(self, settings: MemorySettings, rewards: Rewards) -> None:
        self.settings, self.digests = settings, dict[str, str]()
        self._read: dict[Hashable, tuple[list[Dialogue], Scorer, str]] = {}
        for number, stage in enumerate(settings.stages, 1):
            sources = settings.sources_of(stage)
            for role, source in sources.items():
                if source is None:
                    continue
                key = source_key(source)
                if key not in self._read:
                    table = read_table(source, settings.inputs.header, role, settings.is_resumed)
                    dialogues, turns = read_dialogues(table, settings.inputs.system_prompt)
                    self._read[key] = dialogues, rewards.scorer(turns), table.digest()
                self.digests[f"stage {number}'s {role}"] = self._read[key][2]
            _check(stage, number, **sources)

    def of(
        self, stage: StageSettings, role: str, memory_policy: MemoryPolicy
    ) -> tuple[list[Script], Any]:
        """Return a stage's scripts for `data` or `eval_data`, and their scorer."""
        source = self.settings.sources_of(stage)[role]
        if source is None:
            return [], None
        dialogues, scorer, _ = self._read[source_key(source)]
        turns, long_range = stage.turns, stage.strategy == "long-range"
        turns = 1 if stage.strategy == "single-step" else turns
        dialogues = [dialogue.shortened(turns, long_range) for dialogue in dialogues]
        return encode_scripts(dialogues, memory_policy, self.settings.sampling, long_range), scorer


def _check(stage: StageSettings, number: int, data: object, eval_data: object) -> None:
    if data is None:
        raise UsageError(f"data is missing: give --data, or data in stage {number}.")
    if eval_data is None and (stage.patience or stage.stop_at is not None):
        raise UsageError(f"Stage {number} needs eval_data, to know when to stop early.")
    if stage.method == "supervised" and isinstance(stage.lr, dict) and "critic" in stage.lr:
        raise UsageError(f"The critic's lr would be ignored: stage {number} is supervised.")
    if isinstance(stage.lr, dict) and not stage.lr:
        raise UsageError(f"Stage {number} would train nothing. Name a part in its lr.")
