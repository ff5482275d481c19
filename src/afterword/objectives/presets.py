"""The named algorithms, each as its paper states it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from afterword.errors import UsageError, suggestion
from afterword.objectives.objective import Objective


@dataclass(frozen=True)
class Preset:
    """A named algorithm: its objective, and the paper that it comes from."""

    objective: Objective
    title: str
    arxiv: str
    note: str  # where the paper is silent, or has more than the objective


_GRPO = Objective(aggregation="row_mean", kl_coef=0.04, kl_estimator="k3")
_GSPO = Objective(ratio="sequence", clip_low=3e-4, clip_high=4e-4, aggregation="row_mean")

PRESETS: Mapping[str, Preset] = MappingProxyType(
    {
        "ppo": Preset(
            Objective(advantage="gae", normalize_advantages=False),
            "Proximal Policy Optimization",
            "1707.06347",
            "The paper is not about text: gamma and lam are from its control tasks, and it has no "
            "reference model, whitening or value clipping. The value weight, 0.5, is ours.",
        ),
        "grpo": Preset(
            _GRPO,
            "Group Relative Policy Optimization (DeepSeekMath)",
            "2402.03300",
            "The paper gives no clip value (0.2 is PPO's) and no guard on the std (we add 1e-4). "
            "Its k3 term measures the reverse KL but has the gradient of the forward KL.",
        ),
        "grpo_tis": Preset(
            replace(_GRPO, importance_cap=10.0),
            "GRPO with truncated importance sampling",
            "2402.03300",
            "Not in the paper: each token is weighted by trainer over sampler probability, up to "
            "a cap, for samplers whose arithmetic differs from the trainer's.",
        ),
        "dr_grpo": Preset(
            Objective(normalize_advantages=False, aggregation="fixed_length"),
            "GRPO Done Right",
            "2503.20783",
            "The divisor, norm_len, is the token limit; training takes it from max_new_tokens.",
        ),
        "dapo": Preset(
            Objective(clip_high=0.28),
            "Decoupled Clip and Dynamic Sampling Policy Optimization",
            "2503.14476",
            "The preset is the paper's loss. Its sampling rules are the settings resample_tied, "
            "overlong_buffer and mask_truncated, which are off by default.",
        ),
        "dapo_ul": Preset(
            Objective(clip_high=0.28, unlikelihood_coef=0.5),
            "DAPO with unlikelihood on failed groups",
            "2503.14476",
            "Not in the paper: where all of a group's completions get the batch's lowest reward, "
            "probability moves from them to the replies that were not drawn.",
        ),
        "gspo": Preset(
            _GSPO,
            "Group Sequence Policy Optimization",
            "2507.18071",
            "The clip range is narrow because the ratio is a geometric mean over the row.",
        ),
        "gspo_token": Preset(
            replace(_GSPO, ratio="sequence_token"),
            "Group Sequence Policy Optimization, token form",
            "2507.18071",
            "Equal to gspo in value and gradient unless advantages vary within a row.",
        ),
        "cispo": Preset(
            Objective(surrogate="cispo", clip_low=None),
            "Clipped IS-weight Policy Optimization (MiniMax-M1)",
            "2506.13585",
            "The paper leaves the lower bound off and gives no value for the upper; 0.2 is PPO's.",
        ),
        "rloo": Preset(
            Objective(
                advantage="rloo",
                normalize_advantages=False,
                surrogate="reinforce",
                aggregation="row_sum",
                kl_coef=0.03,
                kl_estimator="k1",
                kl_placement="reward",
            ),
            "REINFORCE Leave-One-Out",
            "2402.14740",
            "A completion is one action. There is no ratio, so further updates are uncorrected.",
        ),
        "reinforce_pp": Preset(
            Objective(
                advantage="reinforce_pp",
                aggregation="row_mean",
                kl_coef=0.001,
                kl_estimator="k1",
                kl_placement="reward",
            ),
            "REINFORCE++",
            "2501.03262",
            "Training puts the KL in the reward, takes the undiscounted reward-to-go and whitens "
            "it over all tokens. Advantage 'reinforce_pp_group' first subtracts the group's mean.",
        ),
    }
)


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise UsageError(f"Unknown algorithm {name!r}. {suggestion(name, PRESETS)}")
    return PRESETS[name]
