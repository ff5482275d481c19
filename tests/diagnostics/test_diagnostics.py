"""Each diagnostic against polgrad, and its false-alarm rate under its stated null."""

import math

import pytest
import torch
from polgrad import ClipConfig
from polgrad import diagnostics as theirs
from polgrad.aggregate import Aggregation

from afterword import diagnostics

MASK = torch.arange(12) < (torch.arange(40) % 12 + 1)[:, None]
ZEROS = torch.zeros(MASK.shape, dtype=torch.float64)


def noise(seed, scale=1.0):
    return scale * torch.randn(MASK.shape, generator=torch.Generator().manual_seed(seed)).double()


def test_values_equal_polgrads():
    new, old, advantages = noise(0, 0.3) - 3, ZEROS - 3, noise(1)[:, 0]
    same = lambda ours, its: torch.testing.assert_close(ours, its, atol=1e-9, rtol=0)  # noqa: E731
    for level in ("token", "sequence"):
        same(
            diagnostics.effective_sample_size(new, old, MASK, level).share,
            theirs.importance_ess(new, old, MASK, level=level).ess_ratio,
        )
    same(
        diagnostics.sliding_sample_size(new, old, MASK, 8, 3),
        theirs.sliding_ess(new, old, MASK, window=8, step=3),
    )
    ours, its = diagnostics.mismatch(new, old, MASK), theirs.logprob_mismatch(new, old, MASK)
    same(
        (ours.k1, ours.k2, ours.k3, abs(ours.worst[0][2])),
        (its.kl_k1, its.kl_k2, its.kl_k3, its.gap_abs_max),
    )
    ratio = (new - old).exp()
    ours = diagnostics.clipping(ratio, advantages, MASK, 0.2, 0.3, 1.5)
    its = theirs.clip_report(ratio, advantages, MASK, ClipConfig(0.2, 0.3, 1.5))
    same(
        (
            ours.high_positive,
            ours.high_negative,
            ours.low_positive,
            ours.low_negative,
            ours.no_gradient,
        ),
        (
            its.frac_pos_adv_clipped_high,
            its.frac_neg_adv_clipped_high,
            its.frac_pos_adv_clipped_low,
            its.frac_neg_adv_clipped_low,
            its.gradient_killed_frac,
        ),
    )
    same(
        diagnostics.mean_entropy(MASK, logprobs=new),
        theirs.token_entropy_estimate(new, MASK).entropy_estimate,
    )
    ours = diagnostics.length_bias(advantages, MASK, "token_mean")
    its = theirs.length_bias_probe(advantages, MASK, agg_mode=Aggregation.TOKEN_MEAN)
    same((ours.slope, ours.standard_error), (its.slope, its.slope_se))
    series = advantages - 4.0 * (torch.arange(40) > 24)
    ours, its = (
        diagnostics.trend(series),
        theirs.entropy_trend(series, window=40, generator=torch.Generator()),
    )
    same((ours.slope, ours.change_point), (its.slope, its.changepoint_index))


P_VALUES = {
    "sample size": lambda x, fault: (
        diagnostics.effective_sample_size(x * (0.1 + 0.3 * fault), ZEROS, MASK, noise=0.1).p_value
    ),
    "mismatch": lambda x, fault: diagnostics.mismatch(0.01 * (x - fault), ZEROS, MASK).p_value,
    "clipping": lambda x, fault: (
        diagnostics.clipping((x * (0.2 + 0.2 * fault)).exp(), x, MASK, 0.2, 0.2, noise=0.2).p_value
    ),
    "trend": lambda x, fault: (
        diagnostics.trend(x[:, 0] - fault * torch.arange(40) / 8, permutations=199).p_value
    ),
    "change": lambda x, fault: (
        diagnostics.trend(
            x[:, 0] - 3 * fault * (torch.arange(40) > 20), permutations=199
        ).change_p_value
    ),
    "length": lambda x, fault: (
        diagnostics.length_bias(
            x[:, 0] + fault * MASK.sum(1), MASK, "row_mean", signed=True
        ).p_value
    ),
}


@pytest.mark.parametrize("name", P_VALUES)
def test_false_alarms_and_power(name):
    trials = 300
    alarms = sum(P_VALUES[name](noise(seed), 0) <= 0.1 for seed in range(trials))
    assert abs(alarms - 0.1 * trials) < 3 * math.sqrt(trials * 0.1 * 0.9)
    assert all(P_VALUES[name](noise(seed), 1) <= 0.01 for seed in range(3))
