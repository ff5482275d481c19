"""A check for each kind of fault. It returns when the fault held and what to try, or None."""

import math
from collections.abc import Callable

import numpy as np

from afterword.doctor import gaming, lag_checks, pair_checks, q_checks, reward_checks, ties
from afterword.doctor.collapse import has_improved
from afterword.doctor.fault_intervals import (
    Found,
    Spell,
    fewest_steps,
    latest_spell,
    starting_value,
)
from afterword.doctor.history import RunHistory
from afterword.doctor.stall import stalled


def _above(history: RunHistory, name: str, limit: float, message: str, window: int = 5) -> Found:
    """Find the latest spell of a metric above `limit`, and put its value into `message`."""
    bad = latest_spell(history, name, lambda x: x > limit, window)
    return (bad, message.format(bad.value)) if bad else None


def _entropy_collapse(history: RunHistory) -> Found:
    start = starting_value(history, "entropy")
    explores = history.samples_online and not history.is_in_supervised_stage
    bad = explores and latest_spell(history, "entropy", lambda x: x < 0.1 * start)
    # A fact has one right answer, so a model that learns to recall it should grow certain.
    if not bad or (history.settings.get("memory") and has_improved(history)):
        return None
    return bad, (
        f"Entropy fell from {start:.2g} to {bad.value:.2g}, so the model stopped "
        "exploring. If the reward should still rise, lower lr, or set kl_coef or entropy_coef."
    )


def _runaway_kl(history: RunHistory) -> Found:
    message = (
        "The KL from the starting model is {:.2g} nats a token, so little of it is "
        "left. Raise kl_coef or lower lr, and read the samples."
    )
    return _above(history, "kl", 2, message)


def _sampler_mismatch(history: RunHistory) -> Found:
    message = (
        "The sampler's and the trainer's log-probs differ by {:.2g} on average, so the "
        "gradient is of another distribution than was sampled. Try --precision fp32, then "
        "--no-fast-path; importance_cap corrects a small gap."
    )
    return _above(history, "mismatch/mean", 0.1, message, window=2)


def _stale_replay(history: RunHistory) -> Found:
    lag = "max_lag, " if history.settings.get("max_lag") else ""
    message = (
        "Replayed rollouts are {:.2g} nats a token from the policy, and pull it back "
        f"towards their sampler. Lower {lag}max_age, updates_per_batch or lr."
    )
    return _above(history, "replay/kl", 0.3, message)


def _heavy_clipping(history: RunHistory) -> Found:
    # GSPO clips whole sequences, and many of them by design.
    limit = 0.2 if history.settings.get("ratio", "token") == "token" else 0.7
    message = (
        "{:.0%} of tokens are clipped, so much of each batch is wasted. Lower lr, "
        "update_epochs or minibatches."
    )
    return _above(history, "clip/fraction", limit, message)


def _length_bias(history: RunHistory) -> Found:
    start = starting_value(history, "length/mean")
    bad = latest_spell(history, "length/mean", lambda x: (x > 1.5 * start) | (x < start / 1.5))
    correlations = history.series("length/correlation").values
    if not bad or len(correlations) < 5 or correlations.mean() * np.sign(bad.value - start) < 0.6:
        return None
    return bad, (
        f"Length has gone from {start:.0f} to {bad.value:.0f} tokens, and within groups it "
        f"correlates with the reward at {correlations.mean():.2f}. Unless you mean to reward "
        "length, mend the reward or set overlong_buffer."
    )


def _truncation(history: RunHistory) -> Found:
    # A base model that continues text is cut off from the start, and that is as intended.
    expects_ending = (
        history.prompts_are_messages
        or any(map(history.settings.get, ("chat", "stop", "mask_truncated")))
        or starting_value(history, "groups/tied") > 0.8
    )
    limit = 0.8 if expects_ending else max(0.5, starting_value(history, "length/truncated") + 0.5)
    message = (
        "{:.0%} of completions are cut off at the token limit. Raise max_new_tokens, or "
        "set overlong_buffer or mask_truncated."
    )
    return _above(history, "length/truncated", limit, message)


def _repetition(history: RunHistory) -> Found:
    message = (
        "{:.0%} of three-token runs repeat within their completion: the reward pays for "
        "saying the same thing again. Raise kl_coef, or penalise repetition in the reward."
    )
    return _above(history, "repetition", starting_value(history, "repetition") + 0.3, message)


def _weak_critic(history: RunHistory) -> Found:
    bad = latest_spell(history, "value/explained_variance", lambda x: x < 0.02, window=10)
    # Where a memory is asked for one fact, the best prediction of the reward is a constant.
    if not bad or history.settings.get("memory"):
        return None
    if sum(line["step"] <= (bad.until or math.inf) for line in history.lines) < 20:
        return None
    return bad, (
        f"The critic explains {max(bad.value, 0):.0%} of the returns' variance, so it is no "
        "better than a constant. Change value_lr, or use an algorithm with no critic, such as dapo."
    )


def _no_thinking_spans(history: RunHistory) -> Found:
    steps, shares = history.series("think/tokens")
    is_weighted = history.settings.get("think_kl_weight", 1) != 1
    if not is_weighted or len(steps) < fewest_steps(history) or shares.any():
        return None
    return Spell(int(steps[0])), (
        "think_kl_weight is set, but no thinking span has been seen, so it does nothing. Check "
        "think_tags against samples.jsonl, or teach the format first with --algorithm sft."
    )


CHECKS: dict[str, Callable[[RunHistory], Found]] = {
    "reward_collapse": reward_checks.reward_collapse,
    "reward_gamed": gaming.reward_gamed,
    "unscored": reward_checks.unscored,
    "reward_failures": reward_checks.reward_failures,
    "abstentions": reward_checks.abstentions,
    "tied_groups": ties.tied_groups,
    "stalled": stalled,
    "entropy_collapse": _entropy_collapse,
    "runaway_kl": _runaway_kl,
    "sampler_mismatch": _sampler_mismatch,
    "stale_replay": _stale_replay,
    "stale_samples": lag_checks.stale_samples,
    "long_waits": lag_checks.long_waits,
    "heavy_clipping": _heavy_clipping,
    "length_bias": _length_bias,
    "truncation": _truncation,
    "repetition": _repetition,
    "held_out_gap": reward_checks.held_out_gap,
    "weak_critic": _weak_critic,
    "no_thinking_spans": _no_thinking_spans,
    "overfitting": pair_checks.overfitting,
    "unlikely_chosen": pair_checks.unlikely_chosen,
    "uninformative_q": q_checks.uninformative_q,
}
