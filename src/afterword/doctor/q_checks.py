"""The check and the verdict of an ILQL run: whether Q predicts the scores of held-out samples."""

from afterword.doctor.fault_intervals import Found, Spell
from afterword.doctor.history import RunHistory

_FEWEST_SAMPLES = 20
_STEPS_TO_LEARN = 100
_WEAK = 0.3  # a correlation above this is not nothing, though few samples cannot prove it
_STANDARD_ERRORS = 2.33  # chance gives a correlation above this once in a hundred runs


def uninformative_q(history: RunHistory) -> Found:
    """Find a Q that knows no more of the held-out scores than chance would."""
    (steps, correlations), samples = history.series("eval/q/correlation"), _samples(history)
    enough_steps = min(_STEPS_TO_LEARN, history.settings.get("steps", _STEPS_TO_LEARN))
    if samples < _FEWEST_SAMPLES or steps[-1] < enough_steps:
        return None
    is_informed = correlations > _STANDARD_ERRORS / samples**0.5
    if is_informed[-1] or correlations[-1] > _WEAK:
        return None
    advice = "Check that the scores belong to these texts, or train on more rows or for more steps."
    last_informed = steps[is_informed].max(initial=0)
    if last_informed:
        advice = f"It did at step {last_informed}, so try fewer steps or a lower value_lr."
    return Spell(int(steps[steps > last_informed][0])), (
        f"Q explains nothing of the held-out scores: over {samples} samples its correlation with "
        f"them is {correlations[-1]:.2f}, so guidance would steer by noise. {advice}"
    )


def q_verdict(history: RunHistory) -> tuple[bool | None, str] | None:
    """Judge by the latest evaluation of Q, if there is one after the start."""
    steps, correlations = history.series("eval/q/correlation")
    if not steps.any():
        return None
    evidence = (
        f"Over {_samples(history)} held-out samples, Q's correlation with the scores is "
        f"{correlations[-1]:.2f}."
    )
    if uninformative_q(history):
        return False, f"There is no sign that it is learning. {evidence}"
    return None, f"{evidence} Only `afterword eval` can say how much guidance helps."


def _samples(history: RunHistory) -> int:
    return int(history.series("eval/q/samples").values.max(initial=0))
