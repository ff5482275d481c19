"""The setting `tasks`, and each task's settings: the command's own, with its table laid over."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import BeforeValidator, NonNegativeFloat

from afterword.errors import UsageError
from afterword.settings.base import Settings, all_but, marked, needs
from afterword.settings.data import DataSettings
from afterword.settings.episodes import EpisodeSettings
from afterword.settings.reward import RewardSettings
from afterword.settings.sampling import SamplingSettings
from afterword.settings.sources import DataSource
from afterword.settings.types import FUNCTION, OneOrMore

MOST_TASKS = 256
_NAME = re.compile(r"\w[\w.-]{0,63}")  # it becomes a part of metrics' names
_WAYS = (marked(FUNCTION) & EpisodeSettings.fields().keys()) | {"agent_command"}

Command = TypeVar("Command", covariant=True)


class TaskTable(Settings):
    """The keys that a task may have."""

    without = (
        *all_but(SamplingSettings, "max_new_tokens", "stop", "max_prompt_tokens", "long_prompts"),
        "reward_workers",
    )

    name: str
    """The task's name in metrics and samples."""
    weight: NonNegativeFloat = 1.0
    """Its share of the prompts, relative to the other tasks. With 0 it is only evaluated."""
    eval_data: DataSource = None
    inputs: DataSettings
    sampling: SamplingSettings
    rewards: RewardSettings
    episodes: EpisodeSettings


def _tables(values: list[Any]) -> list[dict[str, Any]]:
    """Validate each task's table, and keep only the keys that it gives."""
    if len(values) > MOST_TASKS:
        raise UsageError(f"as it has {len(values)} tasks, and the limit is {MOST_TASKS}")
    tables: dict[str, dict[str, Any]] = {}
    for number, value in enumerate(values, 1):
        try:
            table = _table(json.loads(value) if isinstance(value, str) else value)
        except (UsageError, json.JSONDecodeError, RecursionError) as error:
            raise UsageError(f"in task {number}: {str(error).rstrip('.')}") from None
        if table["name"] in tables:
            raise UsageError(f"as two tasks are called {table['name']}. Rename one")
        tables[table["name"]] = table
    if tables and all(table.get("weight") == 0 for table in tables.values()):
        raise UsageError("as every weight is 0. Give some task a share")
    return list(tables.values())


def _table(table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise UsageError("it must be a table of settings")
    given = {str(k).lower().replace("-", "_"): x for k, x in table.items() if x is not None}
    if not isinstance(given.get("name"), str) or not _NAME.fullmatch(given["name"]):
        raise UsageError("it needs a name of up to 64 letters, digits, dots, dashes or underscores")
    try:
        values = TaskTable.validated(given).flat()
    except UsageError as error:
        if given.keys() <= TaskTable.fields().keys():
            raise
        raise UsageError(
            f"{str(error).strip()} A task has only the settings of its data, rewards, episodes and "
            "lengths; give any other beside `tasks`"
        ) from None
    return {name: values[name] for name in given}


class TaskList(Settings):
    """The tasks that a command mixes."""

    title = "Data"

    tasks: Annotated[list[dict[str, Any]], BeforeValidator(_tables), OneOrMore] = []
    """Several tasks to mix: `[[tasks]]` in a config, or each as JSON. Each has a `name`, a `weight`
    and its own settings of data, rewards, episodes and lengths, and takes the rest from the run."""


@dataclass(frozen=True)
class TaskSpec(Generic[Command]):
    """One task of a command, with the settings that a command of that task alone would have."""

    name: str  # empty if it is the only one
    weight: float
    settings: Command

    def table_name(self, role: str) -> str:
        """Name its `data` or `eval_data`, for messages and for a checkpoint's digests."""
        return f"task {self.name}'s {role}" if self.name else role

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            if self.name:
                error.args = (f"In the task {self.name}: {error}",)
            raise


class WithTasks(Settings):
    """The base of the settings of a command that takes `tasks`."""

    mixture: TaskList

    @classmethod
    def parse(cls, values: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Self:
        settings = super().parse(values, stored)
        for table, task in zip(settings.mixture.tasks, settings.by_task(), strict=False):
            with task.named_in_errors():
                task.settings._check_task(table, task.weight)
        return settings

    @classmethod
    def missing(cls, given: Mapping[str, Any]) -> list[str]:
        return [name for name in super().missing(given) if name != "data" or not given.get("tasks")]

    @property
    def most_new_tokens(self) -> int:
        """The highest `max_new_tokens` of any task that is trained on."""
        return int(max(x.settings.flat()["max_new_tokens"] for x in self.by_task() if x.weight))

    def by_task(self) -> list[TaskSpec[Self]]:
        """List the tasks. Without `tasks`, the settings themselves describe the only one."""
        tables = self.mixture.tasks
        if not tables:
            return [TaskSpec("", 1.0, self)]
        return [
            TaskSpec(x["name"] if len(tables) > 1 else "", x.get("weight", 1.0), self._of_task(x))
            for x in tables
        ]

    def ignored(self) -> dict[str, str]:
        """Return the settings that no task takes from the run, or has a use for."""
        if not self.mixture.tasks:
            return super().ignored() | needs(False, "at least one task", "tasks")
        need = "a task that does not set its own"
        each = [
            task.settings.ignored() | dict.fromkeys(self._changes(table), need)
            for table, task in zip(self.mixture.tasks, self.by_task(), strict=True)
        ]
        by_all = (name for name in each[0] if all(name in x for x in each) and name != "tasks")
        return {name: each[0][name] for name in by_all}

    def _changes(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a task changes. Its own way or reward replaces all of the run's."""
        replaced = set(_WAYS) if _WAYS & table.keys() else set()
        if "reward" in table:
            replaced.add("reward_weights")
        if table.get("weight") == 0:
            replaced.add("data")
        changes = {name: TaskTable.fields()[name].default for name in replaced} | dict(table)
        return {name: value for name, value in changes.items() if name in self.fields()}

    def _of_task(self, table: Mapping[str, Any]) -> Self:
        settings = self.replace(tasks=[], **self._changes(table))
        for section in settings._walk():
            section._given = self._given | table.keys()
        return settings

    def _check_task(self, table: Mapping[str, Any], weight: float) -> None:
        """Check these settings, which are those of the task with this table."""
        values, ignored = self.flat(), self.ignored()
        for name in table:
            if name not in ("name", "weight", *values):
                raise UsageError(f"{name} would be ignored: it needs the command train.")
            if name in ignored:
                raise UsageError(f"{name} would be ignored: it needs {ignored[name]}.")
        if not weight and "data" in table:
            raise UsageError("data would be ignored: it needs a weight above 0.")
        is_sampled = weight and "data" not in ignored
        if is_sampled and values["data"] is None:
            raise UsageError("data is missing. Give it in the task, or beside `tasks`.")
        if not is_sampled and values.get("eval_data") is None:
            raise UsageError("it is not sampled for training, and has no eval_data. Remove it.")
        for section in self._walk():
            section.check()
