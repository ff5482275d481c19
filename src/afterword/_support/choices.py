"""The names of an objective's choices. Free of torch, so that `--help` can list them."""

from typing import Literal

Advantage = Literal["group", "rloo", "reinforce_pp", "reinforce_pp_group", "gae"]
Ratio = Literal["token", "sequence", "sequence_token"]
Surrogate = Literal["clipped", "plain", "reinforce", "cispo"]
Level = Literal["token", "sequence"]
KLEstimator = Literal["k1", "k2", "k3", "abs", "reverse"]
KLPlacement = Literal["loss", "reward"]
OffPolicy = Literal["centring", "none"]
Aggregation = Literal["token_mean", "row_mean", "row_sum", "fixed_length"]

DEFAULT_ALGORITHM = "dapo_ul"
PRESET_NAMES = (
    "dapo_ul",
    "dapo",
    "grpo",
    "grpo_tis",
    "dr_grpo",
    "gspo",
    "gspo_token",
    "cispo",
    "rloo",
    "reinforce_pp",
    "ppo",
)

DPOLoss = Literal["sigmoid", "sigmoid_norm", "ipo", "sft"]

Route = Literal["token", "sequence"]
Correction = Literal["full", "moment", "stratified_safe", "mc", "topk", "binary"]
Baseline = Literal["none", "running", "leave_one_out"]
RecordKind = Literal["moment", "sparse", "hidden", "dense"]
