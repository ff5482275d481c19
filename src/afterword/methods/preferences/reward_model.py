"""Train a reward model: a language model's body, with one score at the last token."""

from functools import partial

import torch
import transformers
from torch import Tensor

from afterword.engine.batch import BatchLoss
from afterword.engine.default_lr import first_lr
from afterword.engine.engine import Engine
from afterword.errors import UsageError
from afterword.methods.preferences.encoding import ScoreEncoder
from afterword.methods.preferences.learner import PairLearner, pairs_of
from afterword.methods.preferences.settings import RewardModelSettings
from afterword.methods.preferences.source import PairSource, read_files
from afterword.model.border import Network, Tokenizer
from afterword.model.io.loading import load_tokenizer
from afterword.model.paths import Outputs
from afterword.model.policy import Policy
from afterword.objectives import reward_model_losses
from afterword.runs.classifier import ScoreHead, as_classifier, as_language_model
from afterword.training.method import Context, Method
from afterword.trajectory import Trajectory

_NEW_HEAD_LR = 10  # times lr: it starts at 0, and must grow before the body can matter


class RewardModel(PairLearner):
    """A learner that scores a side from its last hidden state. It computes no logits."""

    heads: ScoreHead

    def __init__(self, engine: Engine, head: ScoreHead, center_coef: float) -> None:
        super().__init__(engine)
        self.heads, self.center_coef = head, center_coef

    def backward(self, sides: list[Trajectory], is_held_out: bool) -> Tensor:
        weight = self.heads.score.weight
        margins = weight.new_tensor([side.notes["margin"] for side in sides[::2]])
        table = weight.new_zeros(len(margins), len(self.names))

        def loss(part: list[int], outputs: Outputs) -> Tensor:
            assert outputs.hidden is not None
            pairs = pairs_of(part)
            scores = self.heads.score(outputs.hidden.to(weight.dtype)).view(-1, 2)
            losses = reward_model_losses(scores, margins[pairs], center_coef=self.center_coef)
            table[pairs] = torch.column_stack([losses, scores]).detach()
            return losses.sum() / len(margins)

        terms = BatchLoss(self.policy.outputs, loss, [table], together=2)
        self.engine.forward_backward(sides, terms)
        return table


def build(settings: RewardModelSettings, context: Context) -> Method:
    files = read_files(settings, with_margins=True)
    policy, earlier_head = _load(settings, context)
    codec, head = policy.codec, earlier_head or ScoreHead(policy.width)
    limit = settings.lengths.limit(codec.context_length)
    encoder = ScoreEncoder(codec, settings, limit, files["data"].pairs)
    _prepare(policy.network, head, codec.tokenizer)
    source = PairSource(settings, files, encoder, codec)
    learner = RewardModel(context.engine, head, settings.center_coef)
    if earlier_head is None:
        learner.head_lr = _NEW_HEAD_LR * first_lr(settings.optimizer, policy, settings.lr_share)
    evaluate = partial(learner.evaluate, source.held_out) if source.held_out else None
    return Method(policy, source, learner, evaluate, {})


def _prepare(network: Network, head: ScoreHead, tokenizer: Tokenizer) -> None:
    """Refuse now a model that could not be saved as a classifier, and freeze its unused head."""
    if not isinstance(network, transformers.PreTrainedModel):
        raise UsageError("A reward model is saved as a classifier: give a transformers model.")
    as_classifier(network, head, tokenizer)
    unused = network.get_output_embeddings()
    if unused.weight is not network.get_input_embeddings().weight:
        unused.requires_grad_(False)


def _load(settings: RewardModelSettings, context: Context) -> tuple[Policy, ScoreHead | None]:
    """Load the policy; and its head too, if the model is a reward model already."""
    if not type(settings.policy.model).__name__.endswith("ForSequenceClassification"):
        policy = context.load_policy()
        return policy, policy.origin.head
    tokenizer = load_tokenizer(settings.policy)
    model, head = as_language_model(settings.policy.model)
    return context.load_policy(model=model, tokenizer=tokenizer), head
