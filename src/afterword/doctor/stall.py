"""Find a run whose reward has stopped rising because its model has grown sure of wrong replies."""

from afterword.doctor.fault_intervals import Found, latest_spell, starting_value
from afterword.doctor.history import RunHistory, Series
from afterword.doctor.trend import change_in

_WINDOW = 20  # steps
_MANY_FAILED = 0.3  # of the groups
_ENTROPY_LEFT = 0.5  # of the first steps'


def stalled(history: RunHistory) -> Found:
    """Find a stretch in which many groups fail outright, with little entropy and no gain."""
    failed = latest_spell(history, "groups/failed", lambda x: x > _MANY_FAILED, _WINDOW, _WINDOW)
    if not failed:
        return None
    end = failed.until or history.lines[-1]["step"]
    start, entropies = starting_value(history, "entropy"), _latest(history, "entropy", end, _WINDOW)
    if not len(entropies.values) or entropies.values.mean() >= _ENTROPY_LEFT * start:
        return None
    change = change_in(_latest(history, "reward/mean", end, 3 * _WINDOW))
    if not change or change.rose:
        return None
    steps, values = history.series("entropy")
    first = max(failed.step, int(steps[values < _ENTROPY_LEFT * start][0]))
    cure = (
        "Start again with a lower lr or a larger group_size, or add easier prompts."
        if history.settings.get("unlikelihood_coef")
        else "Start again with --algorithm dapo_ul, which learns from such groups, or a lower lr."
    )
    return failed._replace(step=first), (
        f"The reward has stopped rising, as the model is sure of wrong replies. Entropy fell from "
        f"{start:.2g} to {entropies.values.mean():.2g}, and in {failed.value:.0%} of groups every "
        f"completion gets the lowest reward. {cure}"
    )


def _latest(history: RunHistory, name: str, end: int, count: int) -> Series:
    steps, values = history.series(name)
    kept = (steps <= end) & (steps > end - count)
    return Series(steps[kept], values[kept])
