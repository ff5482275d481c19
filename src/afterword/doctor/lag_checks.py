"""Check whether a lag is hurting a run, or would help it."""

import math
from dataclasses import replace

from afterword.doctor.fault_intervals import Found, latest_spell
from afterword.doctor.history import RunHistory

_LEAST_SECONDS = 0.2  # of waiting in a step; less may be the machine's own noise
_MOST_ADVISED = 4


def stale_samples(history: RunHistory) -> Found:
    bad = latest_spell(history, "lag/untrusted", lambda x: x > 0.2)
    if not bad:
        return None
    outcome = "Score centring leaves them out. Lower max_lag or lr."
    if history.settings.get("off_policy") != "centring":
        outcome = "They bias the gradient. Give --off-policy centring, or lower max_lag or lr."
    return bad, (
        f"Samples are stale: {bad.value:.0%} of tokens are now under half as likely as when they "
        f"were drawn, or over five times. {outcome}"
    )


def long_waits(history: RunHistory) -> Found:
    if history.settings.get("max_lag") != 0:  # it has a lag, or its method takes none
        return None
    # Only slow steps count, and only if most steps are slow.
    lines = [
        {"step": x["step"], "share": _waiting_share(x["time/wait"], x["time/step"])}
        for x in history.lines
        if x.get("time/wait")
    ]
    bad = latest_spell(replace(history, lines=lines), "share", lambda x: x > 0.5)
    if not bad:
        return None
    lag = min(math.ceil(bad.value / max(1 - bad.value, 0.01)), _MOST_ADVISED)
    return bad, (
        f"{bad.value:.0%} of a step is spent waiting for rewards, episodes or a server. If those "
        f"can take more calls at once, a run with --max-lag {lag} would train meanwhile."
    )


def _waiting_share(wait: float, step: float) -> float:
    return wait / step if wait > _LEAST_SECONDS else 0.0
