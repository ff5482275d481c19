"""Direct Preference Optimization."""

from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from afterword.engine.batch import BatchLoss, TrainBatch
from afterword.engine.engine import Engine
from afterword.errors import UsageError
from afterword.methods.preferences.encoding import ReplyEncoder
from afterword.methods.preferences.learner import PairLearner, pairs_of
from afterword.methods.preferences.settings import DPOSettings
from afterword.methods.preferences.source import PairSource, read_files
from afterword.model.paths import Scores
from afterword.model.pictures import allow_pictures
from afterword.model.policy import Policy
from afterword.objectives import dpo_losses
from afterword.training.method import Context, Method
from afterword.trajectory import Trajectory, padded

_FILE = "reference_logprobs.safetensors"


class DPO(PairLearner):
    """A learner whose score for a reply is beta times its log-ratio to the starting model."""

    names = (*PairLearner.names, "logprob/chosen", "logprob/rejected")
    reference: Policy

    def __init__(self, engine: Engine, settings: DPOSettings, source: PairSource) -> None:
        super().__init__(engine)
        weights = settings.dpo_loss_weights or [1.0] * len(settings.dpo_loss)
        self.losses = list(zip(settings.dpo_loss, weights, strict=True))
        self.beta = settings.dpo_beta
        self.reference, self.checksum = self.policy.frozen_copy(), source.pairs.checksum()
        # The reference never changes, so it reads each pair once. NaN: not yet.
        self.known, self.known_held_out = (
            torch.full((len(pairs or ()), 2), torch.nan)
            for pairs in (source.pairs, source.held_out)
        )

    def backward(self, sides: list[Trajectory], is_held_out: bool) -> Tensor:
        batch = TrainBatch(sides, self.policy)
        references = self._references(batch, self.known_held_out if is_held_out else self.known)
        lengths = batch.mask.sum(1).view(-1, 2)
        mean_length = float(lengths[:, 0].float().mean())
        table = references.new_zeros(len(lengths), len(self.names))

        def loss(part: list[int], scores: Scores) -> Tensor:
            pairs = pairs_of(part)
            logprobs = padded(scores.logprobs, batch.mask[part]).sum(1).view(-1, 2)
            each = partial(dpo_losses, logprobs, references[pairs], lengths[pairs], beta=self.beta)
            terms = [w * each(loss=name, mean_chosen_length=mean_length) for name, w in self.losses]
            losses, rewards = torch.stack(terms).sum(0), self.beta * (logprobs - references[pairs])
            table[pairs] = torch.column_stack([losses, rewards, logprobs]).detach().to(table)
            return losses.sum() / len(table)

        self.engine.forward_backward(sides, BatchLoss(self.policy, loss, [table], together=2))
        return table

    def save_files(self, folder: Path) -> None:
        # Measured again in other batches, they would round otherwise than in an unbroken run.
        safetensors.torch.save_file(
            {"logprobs": self.known}, folder / _FILE, {"pairs": self.checksum}
        )

    def load_files(self, folder: Path) -> None:
        with safetensors.safe_open(folder / _FILE, "pt") as file:
            # Another release may have made other tokens of the same rows. Then all are measured.
            if (file.metadata() or {}).get("pairs") == self.checksum:
                self.known = file.get_tensor("logprobs").clone()

    def _references(self, batch: TrainBatch, known: Tensor) -> Tensor:
        """Return the reference's [pairs, 2] log-probs, measuring those that are not yet known."""
        pairs = [side.group for side in batch.trajectories[::2]]
        is_new = known[pairs, 0].isnan().tolist()
        # A batch that is larger than the data has some pairs twice.
        if places := {pair: place for place, pair in enumerate(pairs) if is_new[place]}:
            sides = [2 * place + side for place in sorted(places.values()) for side in (0, 1)]
            (logprobs,) = self.engine.measure(batch, only=sides, policy=self.reference, together=2)
            known[list(places)] = logprobs.sum(1).view(-1, 2)[list(places.values())].to(known)
        return known[pairs].to(self.policy.device)


def build(settings: DPOSettings, context: Context) -> Method:
    losses, weights = settings.dpo_loss, settings.dpo_loss_weights
    if weights is not None and len(weights) != len(losses):
        raise UsageError(
            f"dpo_loss_weights has {len(weights)} numbers for {len(losses)} losses. "
            "Give one for each."
        )
    files = read_files(settings, with_margins=False)
    policy = context.load_policy()
    if any(file.has_pictures for file in files.values()):
        allow_pictures(policy)
    limit = settings.lengths.limit(policy.codec.context_length)
    encoder = ReplyEncoder(policy.codec, settings, limit)
    source = PairSource(settings, files, encoder, policy.codec)
    policy.codec.save_stops()
    learner = DPO(context.engine, settings, source)
    evaluate = partial(learner.evaluate, source.held_out) if source.held_out else None
    return Method(policy, source, learner, evaluate, {})
