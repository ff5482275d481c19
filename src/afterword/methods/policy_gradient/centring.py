"""The policy-gradient loss with score centring, for samples of earlier weights."""

import torch
from torch import Tensor

from afterword.methods.policy_gradient.loss import PolicyLoss
from afterword.model.backends.transfers import upload
from afterword.model.paths import Scores
from afterword.objectives.centring import centred_scores
from afterword.objectives.loss import plus_kl
from afterword.objectives.support import FLOOR
from afterword.rollouts.summary import Metrics
from afterword.trajectory import Trajectory, padded


class CentredLoss(PolicyLoss):
    """A `PolicyLoss` whose surrogate is -A times the centred score.

    Its scores are [N, 1 + size]: of each action, and then of the sampler's likeliest ids there.
    """

    def _forward(self, trajectories: list[Trajectory]) -> Scores:
        policy = self.engine.policy
        actions = upload([token for x in trajectories for token in x.action_ids], policy.device)
        ids = torch.cat([actions[:, None], _head(trajectories, "ids").to(actions)], dim=1)
        temperature, entropy = trajectories[0].temperature, bool(self.objective.entropy_coef)
        return policy.outputs(trajectories).score(ids, temperature, entropy)

    def _action_logprobs(self, scores: Scores) -> Tensor:
        return scores.logprobs[:, 0]

    def _token_losses(self, part: list[int], logprobs: Tensor, scores: Scores) -> Tensor:
        batch, mask, log_p = self.batch, self.mask[part], scores.logprobs.clamp(min=FLOOR)
        log_q = _head([self.batch.trajectories[index] for index in part], "logprobs").to(log_p)
        log_q_a = batch.sampler_logprobs[part][mask]
        centred = padded(centred_scores(log_p[:, 0], log_q_a, log_p[:, 1:], log_q), mask)
        losses, kl = -batch.advantages[part] * centred, batch.reference_kl
        if kl is None:
            return losses
        tables = logprobs, kl.logprobs[part], mask, kl.weights[part]
        return plus_kl(self.objective, losses, *tables, check=False)

    def _clipping(self, indices: list[int], trained: list[int]) -> Metrics:
        return {}


def _head(trajectories: list[Trajectory], name: str) -> Tensor:
    return torch.cat([x.record.tensors[name] for x in trajectories if x.record])
