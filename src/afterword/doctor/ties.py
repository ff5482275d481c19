"""Find batches whose rewards tie, and so teach nothing, and name the cure that fits."""

from dataclasses import replace

from afterword._support.json_types import JsonObject
from afterword.doctor.collapse import has_improved
from afterword.doctor.fault_intervals import Found, latest_spell
from afterword.doctor.history import RunHistory

_NEARLY_ALL = 0.8
# One batch is enough to go by, unless it is so small that a healthy run's often ties.
_FEWEST_GROUPS, _FEWEST_COMPLETIONS = 2, 8


def tied_groups(history: RunHistory) -> Found:
    """Find steps in which nearly all groups have a single reward, from the first step on."""
    settings = history.settings
    # Ties are no fault where a teacher still grades each token, nor once the task is solved.
    if "teacher" in settings or not history.samples_online:
        return None
    lines = [{"step": x["step"], "tied": _idle_share(x, settings)} for x in history.lines]
    fewest = 1 if _one_batch_tells(settings) else None
    bad = latest_spell(replace(history, lines=lines), "tied", lambda x: x > _NEARLY_ALL, 5, fewest)
    if not bad or has_improved(history):
        return None
    spell = [x for x in history.lines if bad.step <= x["step"] <= (bad.until or x["step"])]
    fact = f"In {bad.value:.0%} of groups every completion has the same reward"
    if not _compares_within_groups(settings):
        fact = "Every completion of a batch has the same reward"
    cure = _cure(replace(history, lines=spell[-5:]))
    return bad, f"{fact}, so there is little to learn from. {cure}"


def _one_batch_tells(settings: JsonObject) -> bool:
    groups = settings.get("prompts_per_step", _FEWEST_COMPLETIONS)
    completions = groups * settings.get("group_size", 1)
    return groups >= _FEWEST_GROUPS and completions >= _FEWEST_COMPLETIONS


def _compares_within_groups(settings: JsonObject) -> bool:
    """Check whether advantages come from groups. If not, tied groups that differ still teach."""
    return (
        settings.get("group_size") != 1
        and settings.get("advantage") not in ("gae", "reinforce_pp")
        and settings.get("baseline") not in ("none", "running")
    )


def _idle_share(line: JsonObject, settings: JsonObject) -> float | None:
    """Return the share of a step's trained groups that tie."""
    if not _compares_within_groups(settings):
        is_alone = settings.get("prompts_per_step", 2) * settings.get("group_size", 1) == 1
        return None if is_alone or line.get("reward/std") is None else line["reward/std"] == 0
    tied, wanted = line.get("groups/tied"), settings.get("prompts_per_step")
    if tied is None or line.get("reward/mean", 0) is None:  # nothing was scored
        return None
    if wanted and line.get("groups/resampled"):
        return max(0, 1 - (1 - tied) * (wanted + line["groups/resampled"]) / wanted)
    return tied


def _cure(tied: RunHistory) -> str:
    """Tell from tied steps whether the prompts are too easy or too hard, or replies too long."""
    # By its parts, since a format reward that is always paid hides an answer that is always wrong.
    parts = [name for name in tied.names("rewards/") if name != "rewards/overlong"]
    means = {name: _mean(tied, name) for name in parts or ["reward/mean"]}
    known = {name: mean for name, mean in means.items() if mean is not None}
    if known and all(_NEARLY_ALL < mean <= 1 for mean in known.values()):
        return (
            "Nearly every reply is already right. Use harder prompts, or check in samples.jsonl "
            "that the reward does not accept wrong replies."
        )
    cause = "Check in samples.jsonl that the reward tells better replies from worse. If it does,"
    lowest = min(known, key=known.__getitem__, default=None)
    if lowest and known[lowest] < 1 - _NEARLY_ALL:
        name = lowest.removeprefix("rewards/")
        wrong = "The reward marks nearly every reply as wrong"
        low = f"The reward {name} is seldom earned" if len(known) > 1 else wrong
        cause = (
            f"{low} (its mean is {known[lowest]:.2g}). Check in samples.jsonl that it accepts a "
            "right reply. If it does,"
        )
    cure = (
        f"{cause} give the model a warm start: train it on some good replies with --algorithm "
        "sft, and give that run as --model. Or add easier prompts, give partial credit, use a "
        "stronger model, or raise group_size, temperature or resample_tied."
    )
    cut_off = _mean(tied, "length/truncated") or 0
    if cut_off > 0.5:
        return (
            f"{cut_off:.0%} of replies are cut off at the token limit: if that is before their "
            f"answer, raise max_new_tokens first. {cure}"
        )
    return cure


def _mean(history: RunHistory, name: str) -> float | None:
    values = history.series(name).values
    return float(values.mean()) if len(values) else None
