"""Split the history of a run of several tasks into one history for each task."""

from dataclasses import replace

from afterword._support.json_types import JsonObject
from afterword.doctor.history import RunHistory


def task_histories(history: RunHistory) -> dict[str, RunHistory]:
    """Return each task's own metrics and settings, by its name. A lone task is the run itself."""
    logged = (key for log in (history.lines, history.evaluations) for x in log[:1] for key in x)
    names = dict.fromkeys(key.split("/")[1] for key in logged if key.startswith("tasks/"))
    return {name: _of_task(history, name) for name in names}


def _of_task(history: RunHistory, name: str) -> RunHistory:
    tables = {table["name"]: table for table in history.settings.get("tasks", ())}
    settings = history.settings | tables.get(name, {})
    shares = history.series(f"tasks/{name}/share").values
    if len(shares) and "prompts_per_step" in settings:
        settings["prompts_per_step"] = max(1, round(settings["prompts_per_step"] * shares.mean()))
    lines = [_own(line, name) for line in history.lines]
    evaluations = [_own(line, name) for line in history.evaluations]
    return replace(
        history,
        settings=settings,
        lines=[line for line in lines if line.get("share") != 0],
        evaluations=[line for line in evaluations if len(line) > 1],
        prompts_are_messages=False,  # it may be true only of another task
    )


def _own(line: JsonObject, name: str) -> JsonObject:
    prefix = f"tasks/{name}/"
    own = {key.removeprefix(prefix): x for key, x in line.items() if key.startswith(prefix)}
    return {"step": line["step"]} | own
