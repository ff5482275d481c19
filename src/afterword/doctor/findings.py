"""What is wrong with a run, since which step, and what to try.

A fault must hold on average over several steps, up to the latest; one bad batch is not a finding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from afterword.doctor.history import History
from afterword.doctor.learning import change_in, held_out_change


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    message: str


class _Spell(NamedTuple):
    step: int  # since which the running mean has been bad
    value: float  # its latest


Found = tuple[int, str] | None


def findings(history: History) -> list[Finding]:
    history = history.latest_stage()
    found = ((kind, check(history)) for kind, check in _CHECKS.items())
    return [Finding(kind, *result) for kind, result in found if result]


def _since(
    history: History, name: str, is_bad: Callable[[np.ndarray], np.ndarray], window: int = 5
) -> _Spell | None:
    steps, values = history.series(name)
    window = min(window, max(len(values), _fewest_steps(history)))
    if len(values) < window:
        return None
    means = np.convolve(values, np.ones(window) / window, "valid")
    if not is_bad(means)[-1]:
        return None
    start = int(np.flatnonzero(~is_bad(means)).max(initial=-1)) + 1
    return _Spell(int(steps[start + is_bad(values[start:]).argmax()]), float(means[-1]))


def _fewest_steps(history: History) -> int:
    return min(3, history.settings.get("steps", 3))


def _start(history: History, name: str) -> float:
    values = history.series(name).values
    return float(values[:2].mean()) if len(values) else 0.0


def _tied_groups(history: History) -> Found:
    change = change_in(history.series("reward/mean"))
    # Groups that tie because the task has been solved are no fault.
    if not (bad := _since(history, "groups/tied", lambda x: x > 0.8)) or (change and change.rose):
        return None
    return bad.step, (
        f"In {bad.value:.0%} of groups every completion has the same reward, so they give no "
        "gradient. Check the reward on samples.jsonl; then raise group_size or temperature, use "
        "prompts that the model sometimes solves, or set resample_tied."
    )


def _entropy_collapse(history: History) -> Found:
    start = _start(history, "entropy")
    explores = history.samples_online and not history.is_in_supervised_stage
    bad = explores and _since(history, "entropy", lambda x: x < 0.1 * start)
    # A fact has one right answer, so a model that learns to recall it should grow certain.
    change = history.settings.get("memory") and change_in(history.series("reward/mean"))
    if not bad or (change and change.rose):
        return None
    return bad.step, (
        f"Entropy has fallen from {start:.2g} to {bad.value:.2g}, so the model has stopped "
        "exploring. If the reward should still rise, lower lr, or set kl_coef or entropy_coef."
    )


def _runaway_kl(history: History) -> Found:
    bad = _since(history, "kl", lambda x: x > 2)
    if not bad:
        return None
    return bad.step, (
        f"The KL from the starting model is {bad.value:.2g} nats a token, so little of it is "
        "left. Raise kl_coef or lower lr, and read the samples."
    )


def _sampler_mismatch(history: History) -> Found:
    bad = _since(history, "mismatch/mean", lambda x: x > 0.1, window=2)
    if not bad:
        return None
    return bad.step, (
        f"The sampler's and the trainer's log-probs differ by {bad.value:.2g} on average, so the "
        "gradient is of another distribution than was sampled. Try --precision fp32, then "
        "--no-fast-path; importance_cap corrects a small gap."
    )


def _stale_replay(history: History) -> Found:
    bad = _since(history, "replay/kl", lambda x: x > 0.3)
    if not bad:
        return None
    return bad.step, (
        f"Replayed rollouts are {bad.value:.2g} nats a token from the policy, and pull it back "
        "towards their sampler. Lower max_age, updates_per_batch or lr."
    )


def _heavy_clipping(history: History) -> Found:
    # GSPO clips whole rows, and many of them by design.
    limit = 0.2 if history.settings.get("ratio", "token") == "token" else 0.7
    bad = _since(history, "clip/fraction", lambda x: x > limit)
    if not bad:
        return None
    return bad.step, (
        f"{bad.value:.0%} of tokens are clipped, so much of each batch is wasted. Lower lr, "
        "update_epochs or minibatches."
    )


def _length_bias(history: History) -> Found:
    start = _start(history, "length/mean")
    bad = _since(history, "length/mean", lambda x: (x > 1.5 * start) | (x < start / 1.5))
    links = history.series("length/correlation").values
    if not bad or len(links) < 5 or links.mean() * np.sign(bad.value - start) < 0.6:
        return None
    return bad.step, (
        f"Length has gone from {start:.0f} to {bad.value:.0f} tokens, and within groups it "
        f"correlates with the reward at {links.mean():.2f}. Unless you mean to reward length, "
        "mend the reward or set overlong_buffer."
    )


def _truncation(history: History) -> Found:
    # A base model that continues text is cut off from the start, and that is as intended.
    expects_ending = history.settings.get("chat") or _start(history, "groups/tied") > 0.8
    limit = 0.8 if expects_ending else max(0.5, _start(history, "length/truncated") + 0.5)
    bad = _since(history, "length/truncated", lambda x: x > limit)
    if not bad:
        return None
    return bad.step, (
        f"{bad.value:.0%} of completions are cut off at the token limit. Raise max_new_tokens, or "
        "set overlong_buffer or mask_truncated."
    )


def _repetition(history: History) -> Found:
    bad = _since(history, "repetition", lambda x: x > _start(history, "repetition") + 0.3)
    if not bad:
        return None
    return bad.step, (
        f"{bad.value:.0%} of three-token runs repeat within their completion: the reward pays for "
        "saying the same thing again. Raise kl_coef, or penalise repetition in the reward."
    )


def _held_out_gap(history: History) -> Found:
    training, held_out = change_in(history.series("reward/mean")), held_out_change(history)
    if not (history.samples_online and training and held_out and training.rose) or held_out.rose:
        return None
    if held_out.after + held_out.margin >= training.after:  # training has only caught up with it
        return None
    last = history.evaluations[-1]["step"]
    if held_out.size + held_out.margin > training.size / 2 or 3 * last < 2 * len(history.lines):
        return None
    return last, (
        f"Training reward went {training}, but held-out reward went {held_out}. The model is "
        "learning these prompts, not the task: add more varied data, or raise kl_coef."
    )


def _weak_critic(history: History) -> Found:
    bad = _since(history, "value/explained_variance", lambda x: x < 0.02, window=10)
    # Where a memory is asked for one fact, the best prediction of the reward is a constant.
    if not bad or len(history.lines) < 20 or history.settings.get("memory"):
        return None
    return bad.step, (
        f"The critic explains {max(bad.value, 0):.0%} of the returns' variance, so it is no "
        "better than a constant. Change value_lr, or use an algorithm with no critic, such as dapo."
    )


def _no_thinking_spans(history: History) -> Found:
    steps, shares = history.series("think/tokens")
    is_weighted = history.settings.get("think_kl_weight", 1) != 1
    if not is_weighted or len(steps) < _fewest_steps(history) or shares.any():
        return None
    return int(steps[0]), (
        "think_kl_weight is set, but no thinking span has been seen, so it does nothing. Check "
        "think_tags against samples.jsonl, or teach the format first with --algorithm sft."
    )


_CHECKS: dict[str, Callable[[History], Found]] = {
    "tied_groups": _tied_groups,
    "entropy_collapse": _entropy_collapse,
    "runaway_kl": _runaway_kl,
    "sampler_mismatch": _sampler_mismatch,
    "stale_replay": _stale_replay,
    "heavy_clipping": _heavy_clipping,
    "length_bias": _length_bias,
    "truncation": _truncation,
    "repetition": _repetition,
    "held_out_gap": _held_out_gap,
    "weak_critic": _weak_critic,
    "no_thinking_spans": _no_thinking_spans,
}
