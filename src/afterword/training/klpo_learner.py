"""The KLPO learner: baselines, the replay buffer, and when to stop replaying."""

import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from afterword import seeds
from afterword.objectives.klpo import leave_one_out_baselines
from afterword.policy.policy import Policy
from afterword.replay.buffer import Buffer, Entry
from afterword.replay.recording import Estimator, OutputLayer
from afterword.replay.store import Store
from afterword.rollouts.summary import Metrics, mean
from afterword.rollouts.thinking import Thinking
from afterword.settings.klpo import KLPOSettings
from afterword.training.anchor import Anchor
from afterword.training.klpo_loss import KLPOUpdate
from afterword.training.method import Context, Learner, Update
from afterword.training.passes import Passes
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

_RUNNING_DECAY = 0.7


class KLPO(Learner):
    def __init__(
        self,
        policy: Policy,
        settings: KLPOSettings,
        context: Context,
        thinking: Thinking,
        estimator: Estimator,
        layers: dict[str, OutputLayer],
        load_layer: Callable[[str], OutputLayer] | None = None,
    ) -> None:
        """`layers` holds the samplers' heads by fingerprint; `load_layer` gets the rest."""
        self.policy, self.settings, self.processes = policy, settings, context.processes
        self.thinking, self.estimator = thinking, estimator
        self.layers, self.load_layer = layers, load_layer
        self.reference = policy.frozen_copy() if settings.kl_coef else None
        self.buffer = Buffer(settings.buffer_size, settings.max_age, settings.max_reuse)
        self.running_mean: float | None = None

    def updates(self, rows: list[Trajectory], step: int, metrics: Metrics) -> Iterator[Update]:
        settings, history = self.settings, []
        metrics |= dict.fromkeys(["loss", "kl", "mismatch/mean", "replay/kl", "replay/ess"])
        entries = self._entries([row for row in rows if row.reward is not None])
        if settings.updates_per_batch > 1:
            self.buffer.add(entries, self.policy.version)
        generator, size = np.random.default_rng((settings.seed, seeds.REPLAY, step)), len(entries)
        for number in range(settings.updates_per_batch):
            entries = self.buffer.sample(size, generator) if number else entries
            if not entries:
                break
            update = self._update(entries, (settings.seed, seeds.SUPPORT, step, number))
            yield update.losses()
            history.append(update.metrics(is_fresh=number == 0 and settings.rollouts is None))
            for entry in entries:
                entry.uses += 1
            kls = zip(entries, update.row_kls(), strict=True)
            self.buffer.discard([entry for entry, kl in kls if kl > settings.max_sampler_kl])
            if history[-1]["replay/kl"] > settings.max_sampler_kl:
                self._note_drift(step)
                break
        if history:
            replay = [name for name in history[0] if name.startswith(("replay/", "loss"))]
            metrics |= history[0] | {name: mean(x[name] for x in history) for name in replay}
        metrics["replay/size"] = len(self.buffer.entries)
        self._forget_layers(rows)

    def state(self) -> dict[str, Any]:
        return {"running_mean": self.running_mean}

    def restore(self, state: dict[str, Any]) -> None:
        self.running_mean = state["running_mean"]

    def save_files(self, folder: Path) -> None:
        if entries := self.buffer.entries:
            store = Store.open_or_create(folder / "buffer", {})
            store.append([entry.rollout for entry in entries], 1)
            for fingerprint in _heads([entry.rollout for entry in entries], "hidden"):
                store.save_head(self.layers[fingerprint])
            counts = json.dumps([(entry.baseline, entry.uses) for entry in entries])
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

    def _entries(self, rows: list[Trajectory]) -> list[Entry]:
        if not rows:
            return []
        rewards = torch.tensor([row.reward for row in rows], dtype=torch.float64)
        baselines = torch.zeros_like(rewards)
        if self.settings.baseline == "leave_one_out":
            baselines = leave_one_out_baselines(rewards, torch.tensor([row.group for row in rows]))
        elif self.settings.baseline == "running":
            baselines += self.running_mean or 0.0
            latest = float(rewards.mean())
            earlier = latest if self.running_mean is None else self.running_mean
            self.running_mean = _RUNNING_DECAY * earlier + (1 - _RUNNING_DECAY) * latest
        return [Entry(*pair) for pair in zip(rows, baselines.tolist(), strict=True)]

    def _update(self, entries: list[Entry], seed: tuple[int, ...]) -> KLPOUpdate:
        settings = self.settings
        passes = Passes([entry.rollout for entry in entries], self.policy, self.processes)
        anchor = None
        if self.reference:
            anchor = Anchor(self.reference, passes, self.thinking, settings.think_kl_weight)
        kl_coef = settings.kl_coef or 0.0
        return KLPOUpdate(
            entries, passes, self.estimator, settings.klpo_beta, self._layer, anchor, kl_coef, seed
        )

    def _layer(self, fingerprint: str) -> OutputLayer:
        if fingerprint not in self.layers and self.load_layer:
            self.layers[fingerprint] = self.load_layer(fingerprint)
        return self.layers[fingerprint]

    def _forget_layers(self, latest: list[Trajectory]) -> None:
        held = [*latest, *(entry.rollout for entry in self.buffer.entries)]
        for fingerprint in self.layers.keys() - _heads(held, "hidden", "moment"):
            del self.layers[fingerprint]

    def _note_drift(self, step: int) -> None:
        if self.settings.rollouts is not None:
            self.is_done = True
            log.warning(
                "Stopping at step %d: the policy is further than max_sampler_kl from the store's "
                "sampler. Collect again with the trained model.",
                step,
            )


def _heads(rollouts: list[Trajectory], *kinds: str) -> set[str]:
    return {row.record.head for row in rollouts if row.record and row.record.kind in kinds}
