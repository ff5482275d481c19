"""A task's rows with their rewards, which are loaded and checked before any model is."""

from typing import NamedTuple

from afterword.data.prompts import PromptTable, with_prompts
from afterword.data.table import Table
from afterword.rewards.scorer import Rewards, Scorer
from afterword.rewards.shared import SharedByRewards
from afterword.settings.online import TaskSettings


class ScoredTable(NamedTuple):
    """One table's prompts, and what scores their completions."""

    table: PromptTable
    scorer: Scorer
    checker: Scorer | None  # `eval_reward`, if the rows are held out


def scored_table(
    rows: Table,
    settings: TaskSettings,
    shared: SharedByRewards,
    is_held_out: bool,
    needs_reward: bool = True,
) -> ScoredTable:
    episodes = settings.episodes
    table = with_prompts(rows, settings.inputs, episodes.writes_prompts)
    is_needed = needs_reward and not episodes.pays
    rewards = Rewards(settings.rewards, shared.device, is_needed, episodes.has_factory, shared)
    return ScoredTable(
        table, rewards.scorer(table), rewards.checker(table) if is_held_out else None
    )
