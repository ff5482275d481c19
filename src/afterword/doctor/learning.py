"""The verdict on a run: whether it is learning, the evidence, and what was found."""

from collections.abc import Iterable

from afterword._support.choices import PRESET_NAMES
from afterword.doctor.findings import Finding, all_findings
from afterword.doctor.gaming import check_change
from afterword.doctor.history import RunHistory
from afterword.doctor.pair_checks import pair_verdict
from afterword.doctor.q_checks import q_verdict
from afterword.doctor.reward_checks import held_out_gap
from afterword.doctor.tasks import task_histories
from afterword.doctor.trend import (
    MetricChange,
    change_in,
    gain_that_matters,
    held_out_change,
    is_flat,
)

_STEPS_TO_SAY_NO = 12
_GAIN_IN_ACCURACY = 0.1  # a fifth of the spread of a coin's toss, as for rewards
# While one of these holds, an earlier rise of the reward counts for nothing.
_FATAL = {
    "reward_collapse": "The reward collapsed at step {}.",
    "reward_gamed": "The reward is being gamed. It has risen, but by step {} the check had fallen.",
    "unscored": "No completion has been scored since step {}.",
}


def verdict(history: RunHistory) -> tuple[bool | None, str]:
    """Judge whether a run is learning (None if that cannot be said), and say why in words."""
    return verdict_given(history, all_findings(history))


def verdict_given(history: RunHistory, found: list[Finding]) -> tuple[bool | None, str]:
    """Give the verdict from all of a run's findings, which take long to find in a long run."""
    tasks = {} if history.distills else task_histories(history)  # a student has one KL
    fatal = None
    if tasks:
        learning, message = _judged_by_task(tasks, found)
    else:
        fatal = _fatal(found)
        learning, message = _judged(history.latest_stage(), fatal)
        if not learning and any(x.kind == "tied_groups" and x.until is None for x in found):
            message += " Nearly all rewards tie, which leaves it little to learn from."
    if others := [_named(finding) for finding in found if finding is not fatal]:
        message += f" Found: {'; '.join(others)}."
    return learning, message


def _fatal(found: Iterable[Finding]) -> Finding | None:
    return next((x for x in found if x.kind in _FATAL and x.until is None), None)


def _judged_by_task(tasks: dict[str, RunHistory], found: list[Finding]) -> tuple[bool | None, str]:
    """Judge each task. A gain at one counts only if no other is the worse for it."""
    verdicts: dict[str, bool | None] = {}
    evidence, failing = [], []
    for name, history in tasks.items():
        fatal, held_out = _fatal(x for x in found if x.task == name), held_out_change(history)
        verdicts[name], message = _judged(history, fatal)
        evidence.append(f"Task {name}: {message}")
        if fatal or (held_out and held_out.fell):
            failing.append(name)
    gaining = [name for name, learning in verdicts.items() if learning]
    if failing:
        learning, claim = False, f"It is going wrong on {', '.join(failing)}."
    elif gaining:
        learning, claim = True, f"It is learning {len(gaining)} of its {len(tasks)} tasks."
    elif None in verdicts.values():
        learning, claim = None, "It is too early to tell."
    else:
        learning, claim = False, "There is no sign that it is learning any task."
    return learning, " ".join([claim, *evidence])


def _judged(history: RunHistory, fatal: Finding | None) -> tuple[bool | None, str]:
    if fatal and fatal.kind == "reward_gamed":
        return False, _FATAL[fatal.kind].format(fatal.step)
    if fatal:
        return False, f"It is not learning. {_FATAL[fatal.kind].format(fatal.step)}"
    if history.learns_pairs:
        return _judged_by_pairs(history)
    if by_q := q_verdict(history):
        return by_q
    held_out = held_out_change(history)
    training = change_in(history.series("reward/mean")) if history.samples_online else None
    changes = {"Training reward": training, "Held-out reward": held_out}
    evidence = " ".join(f"{name} went {change}." for name, change in changes.items() if change)
    check = check_change(history)
    if check:
        evidence = f"{evidence} The check went {check}.".strip()
    if held_out and held_out.fell and training and training.rose:
        return False, f"It is getting worse on held-out prompts. {evidence}"
    shows_no_gain = is_flat(changes.values(), gain_that_matters(history))
    kl = change_in(history.series("teacher/kl"))
    if history.distills and kl:
        evidence = f"The KL from the teacher went {kl}. {evidence}".strip()
        if kl.fell and held_out and held_out.fell:
            return False, f"It is nearing its teacher, and getting worse for it. {evidence}"
        if kl.fell:
            return True, f"It is learning. {evidence}"
        shows_no_gain = is_flat([-kl], gain_that_matters(history, "teacher/kl"))
    if held_out and held_out.rose:
        return True, f"It is learning. {evidence}"
    if training and training.rose:
        learning, claim = _judged_by_transfer(history, training, held_out)
        return learning, f"{claim} {evidence}"
    loss = change_in(history.series("loss"))
    if loss and not history.samples_online and not held_out:
        return None, f"The loss went {loss}. Only `afterword eval` can say if the model is better."
    return _undecided(history, evidence, shows_no_gain, any(x.fell for x in changes.values() if x))


def _judged_by_transfer(
    history: RunHistory, training: MetricChange, held_out: MetricChange | None
) -> tuple[bool | None, str]:
    """Judge a run whose training reward rose, and whose held-out reward has not surely done so."""
    if not held_out or _follows(held_out, training):
        return True, "It is learning."
    is_recent = 3 * history.evaluations[-1]["step"] >= 2 * history.lines[-1]["step"]
    has_room = held_out.after + held_out.margin < training.after
    gain = min(gain_that_matters(history), training.size / 2)
    if held_out_gap(history) or (is_recent and has_room and is_flat([held_out], gain)):
        return False, "It does better on its training prompts, but hardly on held-out ones."
    return None, "The training reward rose, but it is too early to tell if held-out reward follows."


def _follows(held_out: MetricChange, training: MetricChange) -> bool:
    """Check that held-out reward goes the same way, which is all that a few prompts can show."""
    is_likely = held_out.size > held_out.margin / 2 or held_out.after >= training.after
    return is_likely and held_out.size > training.size / 2


def _judged_by_pairs(history: RunHistory) -> tuple[bool | None, str]:
    learning, evidence, change = pair_verdict(history)
    if learning is not None:
        return learning, evidence.strip()
    if not history.evaluations and history.series("passes").values.max(initial=0) > 1:
        return None, f"{evidence} Only --eval-data can say if that holds for new pairs.".strip()
    return _undecided(history, evidence.strip(), is_flat([change], _GAIN_IN_ACCURACY))


def _undecided(
    history: RunHistory, evidence: str, shows_no_gain: bool, fell: bool = False
) -> tuple[bool | None, str]:
    """Judge a run that has shown no gain: either there is none, or noise may hide one."""
    count = len(history.lines)
    if fell or (shows_no_gain and count >= _STEPS_TO_SAY_NO):
        parts = "There is no sign that it is learning.", evidence, _advice_on_lr(history)
        return False, " ".join(filter(None, parts))
    steps = f"{count} step{'' if count == 1 else 's'}"
    stage = history.lines[-1].get("stage") if history.lines else None
    if stage:
        steps += f" of stage {stage}"
    return None, f"After {steps} it is too early to tell. {evidence}".strip()


def _advice_on_lr(history: RunHistory) -> str:
    """Say which setting makes the steps larger, unless the user chose the rate."""
    if not history.series("grad_norm").values.any():
        return ""  # with no gradient, no rate would help
    if history.settings.get("lr") == "auto":
        return (
            "Check with `afterword view` that the better completions get the higher rewards. If "
            "they do, try a higher --step-kl for larger updates, or more --prompts-per-step for "
            "less noise."
        )
    if not history.has_default_lr:
        return ""
    takes_auto = history.settings.get("algorithm") in (*PRESET_NAMES, "klpo")
    cure = "--lr auto" if takes_auto else "a higher --lr"
    return f"It has the default learning rate, {history.settings['lr']:g}. Try {cure}."


def _named(finding: Finding) -> str:
    name = finding.kind.replace("_", " ")
    if finding.task:
        name += f" in {finding.task}"
    if finding.until is None:
        return f"{name} since step {finding.step}"
    return f"{name} from step {finding.step} to {finding.until}"
