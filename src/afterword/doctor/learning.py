"""The verdict on a run: whether it is learning, the evidence, and what was found."""

from afterword._support.choices import PRESET_NAMES
from afterword.doctor.findings import Finding, all_findings
from afterword.doctor.history import History
from afterword.doctor.pair_checks import pair_verdict
from afterword.doctor.q_checks import q_verdict
from afterword.doctor.trend import change_in, held_out_change

_STEPS_TO_SAY_NO = 12
# While one of these holds, an earlier rise of the reward counts for nothing.
_FATAL = {
    "reward_collapse": "The reward collapsed at step {}.",
    "unscored": "No completion has been scored since step {}.",
}


def verdict(history: History) -> tuple[bool | None, str]:
    """Judge whether a run is learning (None if that cannot be said), and say why in words."""
    found = all_findings(history)
    fatal = next((x for x in found if x.kind in _FATAL and x.until is None), None)
    learning, message = _judged(history.latest_stage(), fatal)
    if others := [_named(finding) for finding in found if finding is not fatal]:
        message += f" Found: {'; '.join(others)}."
    return learning, message


def _judged(history: History, fatal: Finding | None) -> tuple[bool | None, str]:
    if fatal:
        return False, f"It is not learning. {_FATAL[fatal.kind].format(fatal.step)}"
    if history.learns_pairs:
        learning, evidence = pair_verdict(history)
        if (
            learning is None
            and not history.evaluations
            and history.series("passes").values.max(initial=0) > 1
        ):
            return None, f"{evidence} Only --eval-data can say if that holds for new pairs.".strip()
        return _undecided(history, evidence) if learning is None else (learning, evidence.strip())
    if by_q := q_verdict(history):
        return by_q
    held_out = held_out_change(history)
    training = change_in(history.series("reward/mean")) if history.samples_online else None
    changes = {"Training reward": training, "Held-out reward": held_out}
    evidence = " ".join(f"{name} went {change}." for name, change in changes.items() if change)
    if held_out and held_out.fell and training and training.rose:
        return False, f"It is getting worse on held-out prompts. {evidence}"
    if history.distills and (kl := change_in(history.series("teacher/kl"))):
        evidence = f"The KL from the teacher went {kl}. {evidence}".strip()
        if kl.fell and held_out and held_out.fell:
            return False, f"It is nearing its teacher, and getting worse for it. {evidence}"
        if kl.fell:
            return True, f"It is learning. {evidence}"
    if any(change and change.rose for change in changes.values()):
        return True, f"It is learning. {evidence}"
    if not history.samples_online and not held_out and (loss := change_in(history.series("loss"))):
        return None, f"The loss went {loss}. Only `afterword eval` can say if the model is better."
    return _undecided(history, evidence, any(c and c.fell for c in changes.values()))


def _undecided(history: History, evidence: str, fell: bool = False) -> tuple[bool | None, str]:
    """Judge a run that has shown no gain."""
    if len(history.lines) >= _STEPS_TO_SAY_NO or fell:
        parts = "There is no sign that it is learning.", evidence, _advice_on_lr(history)
        return False, " ".join(filter(None, parts))
    steps = f"{len(history.lines)} steps"
    if history.lines and (stage := history.lines[-1].get("stage")):
        steps += f" of stage {stage}"
    return None, f"After {steps} it is too early to say. {evidence}".strip()


def _advice_on_lr(history: History) -> str:
    """Say which setting makes the steps larger, unless the user chose the rate."""
    if not history.series("grad_norm").values.any():
        return ""  # with no gradient, no rate would help
    if history.settings.get("lr") == "auto":
        return (
            "Check in samples.jsonl that the better completions get the higher rewards. If they "
            "do, try a higher --step-kl for larger updates, or more --prompts-per-step for less "
            "noise."
        )
    if not history.has_default_lr:
        return ""
    takes_auto = history.settings.get("algorithm") in (*PRESET_NAMES, "klpo")
    cure = "--lr auto" if takes_auto else "a higher --lr"
    return f"It has the default learning rate, {history.settings['lr']:g}. Try {cure}."


def _named(finding: Finding) -> str:
    name = finding.kind.replace("_", " ")
    if finding.until is None:
        return f"{name} since step {finding.step}"
    return f"{name} from step {finding.step} to {finding.until}"
