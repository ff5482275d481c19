"""Is the reward really rising?"""

import math
from dataclasses import dataclass

from scipy.special import stdtrit

from afterword.doctor.history import History, Series

_FEWEST_STEPS = 6
_STEPS_TO_SAY_NO = 12


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    margin: float  # half of the difference's 95% interval

    @property
    def size(self) -> float:
        return self.after - self.before

    @property
    def rose(self) -> bool:
        return self.size > self.margin + 1e-9 * abs(self.before)

    @property
    def fell(self) -> bool:
        return Change(-self.before, -self.after, self.margin).rose

    def __str__(self) -> str:
        low, high = self.size - self.margin, self.size + self.margin
        return (
            f"from {self.before:.3g} to {self.after:.3g} "
            f"(95% interval of the change: {low:+.2g} to {high:+.2g})"
        )


def change_in(series: Series) -> Change | None:
    """The last third of the steps against the first, by Student's t."""
    if len(series.values) < _FEWEST_STEPS:
        return None
    count = len(series.values) // 3
    first, last = series.values[:count], series.values[-count:]
    error = math.sqrt((first.var(ddof=1) + last.var(ddof=1)) / count)
    return Change(
        float(first.mean()), float(last.mean()), float(stdtrit(2 * count - 2, 0.975)) * error
    )


def held_out_change(history: History) -> Change | None:
    """The last evaluation against the first. Treating them as independent errs on the wide side."""
    scored = [line for line in history.evaluations if line.get("reward/interval")]
    if len(scored) < 2:
        return change_in(history.series("eval/reward/mean"))
    low, high = sorted((scored[0], scored[-1]), key=lambda line: line["reward/mean"])
    # The intervals may be lopsided, and it is the sides facing each other that decide.
    margin = math.hypot(
        low["reward/interval"][1] - low["reward/mean"],
        high["reward/mean"] - high["reward/interval"][0],
    )
    return Change(scored[0]["reward/mean"], scored[-1]["reward/mean"], margin)


def verdict(history: History) -> tuple[bool | None, str]:
    held_out = held_out_change(history)
    training = change_in(history.series("reward/mean")) if history.samples_online else None
    changes = {"Training reward": training, "Held-out reward": held_out}
    evidence = " ".join(f"{name} went {change}." for name, change in changes.items() if change)
    if any(change and change.rose for change in changes.values()):
        return True, f"It is learning. {evidence}"
    if not history.samples_online and not held_out and (loss := change_in(history.series("loss"))):
        return None, f"The loss went {loss}. Only `afterword eval` can say if the model is better."
    if len(history.lines) >= _STEPS_TO_SAY_NO or any(c and c.fell for c in changes.values()):
        return False, f"There is no sign that it is learning. {evidence}".strip()
    return None, f"After {len(history.lines)} steps it is too early to say. {evidence}".strip()
