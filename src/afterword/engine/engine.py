"""The engine: sample, measure log-probs, add a gradient, update, save."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack, overload

import torch
from torch import Tensor, nn

from afterword._support import seeds
from afterword.chat.pictures.parts import has_picture_parts
from afterword.chat.pictures.picture import rows_have_pictures
from afterword.distributed.group import ProcessGroup
from afterword.engine import checks, losses, saving
from afterword.engine.auto_lr import AutoLR
from afterword.engine.batch import BatchLoss, TrainBatch
from afterword.engine.default_lr import first_lr
from afterword.engine.loading import load_engine
from afterword.engine.losses import TrajectoryLoss
from afterword.engine.optimizer import Optimizer
from afterword.engine.passes import Passes, Readout
from afterword.engine.prompts import Prompt, Prompter
from afterword.errors import UsageError
from afterword.keywords import EngineKeywords
from afterword.model.pictures import allow_like, allow_pictures
from afterword.model.policy import Policy
from afterword.runs.prompting import with_run_prompting
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.settings.engine import EngineSettings
from afterword.settings.optimizer import STEERED_SHARE
from afterword.trajectory import Trajectory, rows_of

Folder = str | os.PathLike[str]


@dataclass
class Hooks:
    """What each `optim_step` calls, in this order."""

    last_backward: Callable[[], None] = lambda: None  # adds any gradient that is still owed
    on_gradient: Callable[[], None] = lambda: None  # it is whole, and not yet clipped
    on_update: Callable[[], None] = lambda: None


@dataclass
class StepRecord:
    """What the updates of one step came to."""

    number: int
    norms: list[float] = field(default_factory=list)  # of each gradient, before clipping
    metrics: dict[str, float | None] = field(default_factory=dict)


class Engine:
    """A model with its sampler and optimiser, for a training loop of your own.

    `model` is a name, a folder, a run or a live model, which is trained in place. Under torchrun,
    every process makes the same calls with the same arguments, and the engine divides the work.
    """

    optimizer: Optimizer
    auto_lr: AutoLR | None
    _passes: Passes
    _step: StepRecord | None
    _pending: list[Trajectory]  # whose gradient waits for `optim_step`

    def __init__(self, model: object, **settings: Unpack[EngineKeywords]) -> None:
        self._settings = given = with_run_prompting(
            EngineSettings.parse({"model": model, **settings})
        )
        policy, self._reference, processes = load_engine(given)
        self._hold(policy, processes)
        self._prompter = Prompter(policy.codec, given.inputs)
        parts: dict[str, tuple[nn.Module, float]] = {
            "policy": (policy, first_lr(given.optimizer, policy, STEERED_SHARE))
        }
        optimizer = Optimizer(parts, given.optimizer, processes, given.steps or 1)
        self.train_with(optimizer, steers=given.optimizer.lr == "auto")
        allocator = ExitStack()
        allocator.enter_context(policy.path.backend.training_allocator())
        weakref.finalize(self, allocator.close)

    @property
    def model(self) -> nn.Module:
        """The transformers model, in peft's wrapper under LoRA."""
        return self.policy.model

    @property
    def tokenizer(self) -> Any:
        return self.policy.codec.tokenizer

    @property
    def rank(self) -> int:
        """This process's number, which is 0 for the one that should print."""
        return self.processes.rank

    def sample(
        self,
        prompts: Sequence[Prompt],
        *,
        group_size: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        stop: str | Sequence[str] | None = None,
    ) -> list[Trajectory]:
        """Draw `group_size` completions of each prompt, and return them prompt by prompt.

        A prompt is text, chat messages, token ids, or a trajectory to continue. Each call draws
        anew. A trajectory's `group` is its prompt's index, or that of the one that it continues.
        """
        checks.check_sampling(prompts, group_size, max_new_tokens, temperature)
        if any(map(has_picture_parts, prompts)):
            self._allow_pictures()
        starts = [self._prompter.start(prompt, index) for index, prompt in enumerate(prompts)]
        self._check(starts, needs_actions=False)
        stop = self._settings.sampling.stop if stop is None else stop
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        sampling = SamplingParams(max_new_tokens, temperature, stop=stops)
        self._draws += 1
        seed = self._settings.policy.seed, seeds.TRAINING, self._draws
        requests = [
            SampleRequest(x.prompt_ids + x.response_ids, (*seed, i, member), f"Prompt {i}", i)
            for i, x in enumerate(starts)
            for member in range(group_size)
        ]
        for request in requests[::group_size]:
            request.check_fits(sampling, self.policy.codec.context_length)
        own = self.processes.shares(range(len(starts)))[self.rank]
        with torch.autocast(self.policy.device.type, enabled=False):
            samples = self.new_sampler().sample([x for x in requests if x.group in own], sampling)
        return [
            replace(self._prompter.extended(starts[x.group], sample), tokenizer=self._fingerprint)
            for x, sample in zip(requests, self.processes.gather(samples), strict=True)
        ]

    def observe(self, trajectory: Trajectory, observation: str | list[Any]) -> Trajectory:
        """Return a trajectory with text or messages added, which are read but never trained on.

        In a chat, text is the user's next message. Give the result to `sample` for the next turn.
        """
        self._check([trajectory])
        if has_picture_parts(observation):
            self._allow_pictures()
        return self._prompter.observed(trajectory, observation)

    def logprobs(
        self, trajectories: Sequence[Trajectory], *, reference: bool = False
    ) -> list[Tensor]:
        """Return the log-probs of each trajectory's actions, with no gradient.

        With `reference`, they are those of the model as it was at the start.
        """
        if reference and self._reference is None:
            raise UsageError("This engine keeps no reference. Make it with reference=True.")
        if not self._check(trajectories):
            return []
        batch = TrainBatch(trajectories, self.policy)
        (table,) = self.measure(batch, policy=self._reference if reference else None)
        return [row[mask] for row, mask in zip(table, batch.mask, strict=True)]

    @overload
    def forward_backward(
        self, trajectories: Sequence[Trajectory], loss: TrajectoryLoss
    ) -> float: ...
    @overload
    def forward_backward(
        self, trajectories: Sequence[Trajectory], loss: BatchLoss[Any]
    ) -> None: ...
    def forward_backward(
        self, trajectories: Sequence[Trajectory], loss: TrajectoryLoss | BatchLoss[Any]
    ) -> float | None:
        """Add to the gradient the sum of `loss(trajectory, logprobs)`, and return that sum.

        The loss is a scalar for each trajectory. If this raises, the gradient so far is dropped.
        """
        if isinstance(loss, BatchLoss):  # a method's, which keeps its own sums
            self._passes.backward(trajectories, loss)
            return None
        if not self._check(trajectories):
            return 0.0
        total = TrainBatch(trajectories, self.policy).zeros(1)
        summed = losses.summed(trajectories, loss, self.policy, total)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                self._passes.backward(trajectories, summed)
        except BaseException:
            self.optimizer.adam.zero_grad()
            self._pending = []
            raise
        self._pending += trajectories
        return total.item()

    def forward_backward_batch(
        self, trajectories: Sequence[Trajectory], loss: Callable[[Tensor, Tensor], Tensor]
    ) -> float:
        """Add the gradient of `loss(logprobs, mask)`, a scalar from the batch's [B, T] tables.

        It suits losses that compare trajectories, and costs one more forward pass.
        """
        value, linear = losses.linearised(trajectories, self.logprobs(trajectories), loss)
        self.forward_backward(*linear)
        return value

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Update the weights from the gradient, and clear it. Returns `grad_norm` and `lr`.

        `lr` takes the place of the engine's own rate for this update.
        """
        checks.check_lr(lr)
        pending, self._pending = self._pending, []
        if self._step:
            return self._update(self._step, self.auto_lr or self.optimizer)
        checks.check_step(bool(pending))
        samples = [x for x in pending if x.sampler_entropies]
        steering = self.auto_lr if samples and lr is None else None
        with self.step(samples, is_fresh=True) as record:
            if steering is None:
                own = first_lr(self._settings.optimizer, self.policy, share=1.0)
                self.optimizer.lrs["policy"] = own if lr is None else lr
            return self._update(record, steering or self.optimizer)

    def save(self, folder: Folder, *, optimizer: bool = False) -> Path:
        """Write the model to a folder that `--model` and transformers open.

        With `optimizer`, it also holds all that `restore` needs to go on from here.
        """
        state: dict[str, object] = {"step": self.policy.version, "draws": self._draws}
        state |= {"auto_lr": self.auto_lr.state()} if self.auto_lr else {}
        precision = self._settings.save_precision or "fp32"
        resumable = saving.Resumable(self.optimizer, state) if optimizer else None
        return saving.save(self.policy, self.processes, Path(folder), precision, resumable)

    def restore(self, folder: Folder) -> int:
        """Go on from `save(folder, optimizer=True)`, and return the number of updates so far.

        This engine must have been made with the same model and settings as the one that saved.
        """
        state = saving.restore(self.policy, self.optimizer, Path(folder))
        self.policy.version, self._draws, self._pending = state["step"], state["draws"], []
        if self.auto_lr and "auto_lr" in state:
            self.auto_lr.restore(state["auto_lr"])
        return state["step"]

    # The built-in loop and its methods also use what follows. It is not public.

    @classmethod
    def around(cls, policy: Policy, processes: ProcessGroup) -> Self:
        """Make an engine for a policy that is loaded already. It trains after `train_with`."""
        engine = cls.__new__(cls)
        engine._hold(policy, processes)
        return engine

    def train_with(self, optimizer: Optimizer, steers: bool, updates_per_step: int = 1) -> None:
        self.optimizer = optimizer
        self.auto_lr = AutoLR(self._passes, optimizer, updates_per_step) if steers else None

    def new_sampler(self) -> PolicySampler:
        """Return what `sample` draws from, for episodes that submit their turns one at a time."""
        return PolicySampler(self.policy)

    def measure(
        self,
        batch: TrainBatch,
        *readings: Readout,
        only: Sequence[int] | None = None,
        policy: Policy | None = None,
        together: int = 1,
    ) -> list[Tensor]:
        """Compute `logprobs` as a [B, T] table, and then one more table for each reading."""
        return self._passes.measure(batch, readings, only, policy, together)

    @contextmanager
    def step(self, trajectories: Sequence[Trajectory], is_fresh: bool) -> Iterator[StepRecord]:
        """Count the updates that are made inside as one step, on these trajectories.

        The schedule, the steering of the rate and the version of the weights all go by steps.
        """
        self._step = record = StepRecord(self.policy.version + 1)
        if self.auto_lr:
            self.auto_lr.begin(trajectories, is_fresh, record.number)
        try:
            yield record
        finally:
            self._step = None
        self.policy.version = record.number
        record.metrics = self.auto_lr.metrics if self.auto_lr else {}

    def _hold(self, policy: Policy, processes: ProcessGroup) -> None:
        self.policy, self.processes, self.hooks = policy, processes, Hooks()
        self._passes, self.auto_lr = Passes(policy, processes), None
        self._step, self._pending, self._draws = None, [], 0

    def _update(self, record: StepRecord, stepper: AutoLR | Optimizer) -> dict[str, float]:
        self.hooks.last_backward()
        self.optimizer.complete_gradient()
        self.hooks.on_gradient()
        record.norms.append(stepper.step(record.number))
        self.hooks.on_update()
        return {"grad_norm": record.norms[-1], "lr": self.optimizer.lr_at(record.number)}

    def _check(self, trajectories: Sequence[Trajectory], needs_actions: bool = True) -> bool:
        """Refuse trajectories that this model cannot read, and say whether there are any."""
        checks.check_trajectories(trajectories, self.policy.codec, self._fingerprint, needs_actions)
        if rows_have_pictures(rows_of(trajectories)):
            self._allow_pictures()
            self.policy.codec.processor_for("A trajectory")
        return len(trajectories) > 0

    def _allow_pictures(self) -> None:
        if not self.policy.path.tower:
            allow_pictures(self.policy)
            if self._reference:
                allow_like(self._reference, self.policy)
            # The chat template may have changed.
            self._prompter = Prompter(self.policy.codec, self._settings.inputs)

    @cached_property
    def _fingerprint(self) -> str:
        return self.policy.codec.identity()["tokenizer"]
