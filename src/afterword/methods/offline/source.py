"""Written samples as a source of trajectories."""

import logging
import math
from collections.abc import Callable
from itertools import groupby
from statistics import fmean, pstdev

import numpy as np

from afterword._support import seeds
from afterword._support.terminal import one_line
from afterword.chat.messages import Chat
from afterword.chat.renderer import Renderer
from afterword.data.order import Order
from afterword.data.samples import Sample
from afterword.data.scored import scored_samples
from afterword.data.table import read_data
from afterword.errors import UsageError
from afterword.methods.offline.experience import Experiences, SampleFormat
from afterword.methods.offline.settings import OfflineSettings
from afterword.model.pictures import allow_pictures
from afterword.model.policy import Policy
from afterword.rollouts.summary import mean
from afterword.training.method import Context, Source, StepBatch, Workload

log = logging.getLogger(__name__)

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 30, 256


class OfflineSource(Source):
    """A source that encodes all written samples once, and serves them in batches."""

    def __init__(
        self,
        settings: OfflineSettings,
        context: Context,
        needs_reward: bool,
        best_fraction: float = 1,
        holds_out: Callable[[Policy], bool] = lambda _: False,
    ) -> None:
        """Read and encode the data. With `holds_out` and no eval_data, set some of it aside."""
        self.size = settings.run.prompts_per_step
        self.digests, read, has_pictures = {}, {}, False
        for role, source in settings.tables.items():
            table = read_data(source, role, settings.inputs)
            samples = list(scored_samples(table, settings.inputs, settings.columns, needs_reward))
            self.digests[role] = table.digest()
            has_pictures |= table.has_pictures
            table.rows = []  # only its name is needed from here on
            read[role] = _best(samples, best_fraction) if needs_reward else samples, table.where
        _check_used(settings, [sample for samples, _ in read.values() for sample in samples])
        self.policy = context.load_policy()
        if has_pictures and settings.run.algorithm == "sft":
            allow_pictures(self.policy)
        codec = self.policy.codec
        samples, where = read["data"]
        if "eval_data" not in read and holds_out(self.policy):
            samples, held_out = _split(samples, settings.policy.seed)
            read |= {"eval_data": (held_out, where)} if held_out else {}
        if settings.split_token is None and any(map(_is_bare, samples)):
            codec.always_open_with_bos()
        renderer = Renderer(codec, settings.inputs.chat_template_kwargs)
        limit = settings.lengths.limit(codec.context_length)
        encoding = SampleFormat(renderer, limit, settings.lengths.truncate, settings.split_token)
        self.experiences = Experiences(samples, encoding, where)
        self.steps = settings.run.count_steps(len(self.experiences), self.size)
        lengths, actions = self.experiences.lengths(), self.experiences.action_lengths()
        self.workload = Workload(lengths, self.size, actions=actions)
        self.held_out = None
        if "eval_data" in read:
            samples, where = read["eval_data"]
            self.held_out = Experiences(samples, encoding, where, scale=self.experiences)
        codec.save_stops()
        self.order = Order(len(self.experiences), settings.policy.seed, settings.run.shuffle)
        self.description = _description(self.experiences, self.steps, self.size)
        if cut := sum(self.experiences.cut):
            lost = "ending" if settings.lengths.truncate == "right" else "start"
            log.warning("%d samples were cut to %d tokens and lost their %s.", cut, limit, lost)

    def batch(self, step: int) -> StepBatch:
        indices = self.order.take((step - 1) * self.size, self.size)
        trajectories = [self.experiences.trajectory(index) for index in indices]
        metrics = {
            "reward/mean": mean(self.experiences.scores[index] for index in indices),
            "length/mean": mean(len(trajectory.action_ids) for trajectory in trajectories),
        }
        return StepBatch(trajectories, [], metrics)


def _check_used(settings: OfflineSettings, samples: list[Sample]) -> None:
    """Refuse the settings that these samples leave without effect."""
    if not any(isinstance(sample.content, Chat) for sample in samples):
        settings.refuse_if_set("chat_template_kwargs", "chats or --chat")
    if all(sample.is_ids for sample in samples):
        settings.refuse_if_set("split_token", "text, and not ids")


def _is_bare(sample: Sample) -> bool:
    """Check whether a sample is text with no prompt."""
    return isinstance(sample.content, str) and not sample.turns


def _best(samples: list[Sample], fraction: float) -> list[Sample]:
    scores = sorted((s.reward for s in samples if s.reward is not None), reverse=True)
    if not scores:
        raise UsageError("No row has a score.")
    if len(scores) < len(samples):
        log.warning("Left out %d rows whose reward is null.", len(samples) - len(scores))
    lowest = scores[math.ceil(len(scores) * fraction) - 1]
    best = [sample for sample in samples if sample.reward is not None and sample.reward >= lowest]
    if fraction < 1:
        log.info("Kept the %d of %d rows that score %g or more.", len(best), len(scores), lowest)
    return best


def _split(samples: list[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    """Set a tenth of the rows aside, if they are enough to judge by. A pair stays together."""
    rows = list(dict.fromkeys(sample.row for sample in samples))
    count = min(len(rows) // 10, _MOST_HELD_OUT)
    if count < _FEWEST_HELD_OUT:
        log.info("The rows are too few to hold some out, so only --eval-data can test Q.")
        return samples, []
    aside = set(np.random.default_rng((seed, seeds.EVALUATION)).choice(rows, count, False).tolist())
    log.info(
        "Holding out %d of %d rows to test Q. Give --eval-data to train on all.", count, len(rows)
    )
    return [x for x in samples if x.row not in aside], [x for x in samples if x.row in aside]


def _description(experiences: Experiences, steps: int, size: int) -> str:
    count, lengths = len(experiences), experiences.lengths()
    passes = steps * size / count
    ids, is_output = next(experiences.tokens(0))
    runs = groupby(zip(ids, is_output, strict=True), key=lambda pair: pair[1])
    texts = [(flag, experiences.codec.decode([t for t, _ in run])) for flag, run in runs]
    shown = "".join(f"⟦{one_line(x, 200)}⟧" if flag else one_line(x, 200) for flag, x in texts[:6])
    lines = [
        f"{steps} steps of {size} samples: {passes:.2g} passes "
        f"over {count:,} samples, of which {sum(experiences.cut):,} were cut.",
        f"Length in tokens: mean {fmean(lengths):.1f}, std {pstdev(lengths):.1f}.",
    ]
    if scores := [score for score in experiences.scores if score is not None]:
        lines.append(f"Reward: mean {fmean(scores):.3g}, std {pstdev(scores):.3g}.")
    return "\n".join([*lines, f"The first sample, with what is trained in ⟦brackets⟧: {shown}"])
