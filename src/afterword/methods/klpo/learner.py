"""The KLPO learner: baselines, the replay buffer, and when to stop replaying."""

import copy
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from afterword._support import seeds
from afterword.chat.thinking import Thinking
from afterword.engine.batch import TrainBatch
from afterword.engine.engine import Engine
from afterword.methods.common.reference_kl import ReferenceKL
from afterword.methods.common.reward_scales import RewardScales
from afterword.methods.common.teacher import Teacher
from afterword.methods.klpo.buffer import Buffer, Entry
from afterword.methods.klpo.loss import CHUNK_LOGITS, KLPOLoss
from afterword.methods.klpo.recorder import Estimator, OutputLayer
from afterword.methods.klpo.settings import KLPOSettings
from afterword.methods.klpo.store import Store
from afterword.objectives.klpo import leave_one_out_baselines
from afterword.rollouts.summary import Metrics, mean
from afterword.training.method import Learner
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

_RUNNING_DECAY = 0.7
_SMALLEST_SCALE = 1e-4  # or the rounding error of tied rewards would become an advantage


class KLPO(Learner):
    """The learner: one update on each fresh batch, then any more from the replay buffer."""

    def __init__(
        self,
        engine: Engine,
        settings: KLPOSettings,
        thinking: Thinking,
        estimator: Estimator,
        layers: dict[str, OutputLayer],
        load_layer: Callable[[str], OutputLayer] | None = None,
    ) -> None:
        """Set up the buffer.

        `layers` holds samplers' heads by fingerprint; `load_layer` gets the rest.
        """
        self.engine, self.policy, self.settings = engine, engine.policy, settings
        self.thinking, self.estimator = thinking, estimator
        self.layers, self.load_layer = layers, load_layer
        self.reference = self.policy.frozen_copy() if settings.kl.kl_coef else None
        klpo = settings.klpo
        self.buffer = Buffer(klpo.buffer_size, klpo.max_age, klpo.max_reuse)
        self.running_mean: float | None = None
        self.teacher: Teacher | None = None
        self.scales = RewardScales()

    def learn(self, trajectories: list[Trajectory], step: int) -> Metrics:
        settings, history = self.settings, []
        metrics: Metrics = dict.fromkeys(["loss", "kl", "mismatch/mean", "replay/kl", "replay/ess"])
        entries = self._entries([x for x in trajectories if x.reward is not None])
        for entry in entries:
            entry.rollout.advantage = entry.advantage
        if settings.klpo.updates_per_batch > 1:
            self.buffer.add(entries, self.policy.version)
        generator = np.random.default_rng((settings.policy.seed, seeds.REPLAY, step))
        size = len(entries)
        for number in range(settings.klpo.updates_per_batch):
            entries = self.buffer.sample(size, generator) if number else entries
            if not entries:
                break
            loss = self._loss(entries, (settings.policy.seed, seeds.SUPPORT, step, number))
            loss.backward()
            self.engine.optim_step()
            is_online = settings.klpo.rollouts is None and not settings.groups.max_lag
            history.append(loss.metrics(is_fresh=number == 0 and is_online))
            if self.teacher and loss.teacher_logprobs is not None:
                history[-1] |= self.teacher.metrics(loss.teacher_logprobs, loss.batch)
            for entry in entries:
                entry.uses += 1
            kls = zip(entries, loss.rollout_kls(), strict=True)
            self.buffer.discard([entry for entry, kl in kls if kl > settings.klpo.max_sampler_kl])
            if history[-1]["replay/kl"] > settings.klpo.max_sampler_kl:
                self._note_drift(step)
                break
        if history:
            replay = [name for name in history[0] if name.startswith(("replay/", "loss"))]
            metrics |= history[0] | {name: mean(x[name] for x in history) for name in replay}
        if history and self.teacher:
            metrics["tokens/teacher"] = sum(x["tokens/teacher"] for x in history)
        metrics["replay/size"] = len(self.buffer.entries)
        self._forget_layers(trajectories)
        return metrics

    def extra_bytes(self, actions: int) -> int:
        """Count the float32 copies of a chunk of logits that the loss and its gradient make."""
        copies = {"moment": 0, "full": 6}.get(self.estimator.correction, 3)
        return copies * 4 * min(actions * self.policy.codec.vocabulary, CHUNK_LOGITS)

    def snapshot(self) -> Callable[[], None]:
        entries, layers = list(map(copy.copy, self.buffer.entries)), dict(self.layers)

        def restore() -> None:
            self.buffer.entries = entries
            self.layers.update(layers)

        return restore

    def state(self) -> dict[str, Any]:
        state = {"running_mean": self.running_mean} | self.scales.state()
        return state | (self.teacher.state() if self.teacher else {})

    def restore(self, state: dict[str, Any]) -> None:
        self.running_mean = state["running_mean"]
        self.scales.restore(state)
        if self.teacher:
            self.teacher.restore(state)

    def save_files(self, folder: Path) -> None:
        if entries := self.buffer.entries:
            store = Store.open_or_create(folder / "buffer", {})
            rollouts = [entry.rollout for entry in entries]
            store.append(rollouts, 1)
            for fingerprint in _heads(rollouts, "hidden"):
                store.save_head(self.layers[fingerprint])
            counts = json.dumps([(x.baseline, x.uses, x.scale) for x in entries])
            (store.path / "entries.json").write_text(counts, encoding="utf-8")

    def load_files(self, folder: Path) -> None:
        if (folder / "buffer").exists():
            store = Store(folder / "buffer")
            rollouts = store.read(store.shards()[0])
            counts = json.loads((store.path / "entries.json").read_text(encoding="utf-8"))
            self.buffer.entries = [
                Entry(x, *count) for x, count in zip(rollouts, counts, strict=True)
            ]
            for fingerprint in _heads(rollouts, "hidden"):
                self.layers[fingerprint] = store.head(fingerprint, self.policy.device)

    def _entries(self, rollouts: list[Trajectory]) -> list[Entry]:
        if not rollouts:
            return []
        scales = self.scales.update(rollouts)
        scaled = [own.apply(x.reward) for x, own in zip(rollouts, scales, strict=True)]
        rewards = torch.tensor(scaled, dtype=torch.float64)
        baselines = torch.zeros_like(rewards)
        if self.settings.klpo.baseline == "leave_one_out":
            baselines = leave_one_out_baselines(rewards, torch.tensor([x.group for x in rollouts]))
        elif self.settings.klpo.baseline == "running":
            baselines += self.running_mean or 0.0
            latest = float(rewards.mean())
            earlier = latest if self.running_mean is None else self.running_mean
            self.running_mean = _RUNNING_DECAY * earlier + (1 - _RUNNING_DECAY) * latest
        scale = 1.0
        if self.settings.klpo.normalize_advantages:
            scale = float((rewards - baselines).square().mean().sqrt()) + _SMALLEST_SCALE
        return [  # in the units of each rollout's own reward
            Entry(rollout, own.centre + own.unit * baseline, scale=own.unit * scale)
            for rollout, baseline, own in zip(rollouts, baselines.tolist(), scales, strict=True)
        ]

    def _loss(self, entries: list[Entry], seed: tuple[int, ...]) -> KLPOLoss:
        batch = TrainBatch([entry.rollout for entry in entries], self.policy)
        weight = self.settings.kl.think_kl_weight
        kl = None
        if self.reference:
            kl = ReferenceKL(self.engine, self.reference, batch, self.thinking, weight)
        graded = self.teacher.logprobs(batch) if self.teacher else None
        engine, estimator, settings = self.engine, self.estimator, self.settings
        return KLPOLoss(engine, entries, batch, estimator, settings, self._layer, kl, seed, graded)

    def _layer(self, fingerprint: str) -> OutputLayer:
        if fingerprint not in self.layers and self.load_layer:
            self.layers[fingerprint] = self.load_layer(fingerprint)
        return self.layers[fingerprint]

    def _forget_layers(self, latest: list[Trajectory]) -> None:
        held = [*latest, *(entry.rollout for entry in self.buffer.entries)]
        for fingerprint in self.layers.keys() - _heads(held, "hidden", "moment"):
            del self.layers[fingerprint]

    def _note_drift(self, step: int) -> None:
        if self.settings.klpo.rollouts is not None:
            self.is_done = True
            log.warning(
                "Stopping at step %d: the policy is further than max_sampler_kl from the store's "
                "sampler. Collect again with the trained model.",
                step,
            )


def _heads(rollouts: list[Trajectory], *kinds: str) -> set[str]:
    return {x.record.head for x in rollouts if x.record and x.record.kind in kinds}
