"""Estimate the most memory that one process of a run will take."""

import math
from functools import cached_property
from typing import NamedTuple

from afterword.model.backends.choose import backend_for
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy
from afterword.sampling.runner import BLOCK_TOKENS
from afterword.settings.training import TrainSettings
from afterword.training.method import Method
from afterword.training.plan import weights
from afterword.training.plan.activations import FLOAT, TokenBytes
from afterword.training.plan.pictures import PictureBytes
from afterword.training.plan.step import StepSizes
from afterword.training.plan.target import GB, Target
from afterword.training.snapshot import MOST_BYTES

_RUNTIME = 0.7 * GB  # Python and its libraries on a CPU; CUDA's context and kernels on a GPU
_HOLES = 1.15  # an allocator cannot reuse all that a step frees
_HEAD_CHUNKS = 3  # of logits: two that are kept, and one at work
_SOFTMAX_COPIES = 4


class MemoryChoice(NamedTuple):
    """The settings that trade time for memory, and never change what is learnt."""

    max_batch_tokens: int
    activation_checkpointing: bool
    kv_cache_gb: float


class MemoryUse(NamedTuple):
    """A run's bytes. The first three stay, and the others take turns."""

    runtime: float
    weights: float
    optimizer: float
    loading: float
    sampling: float
    training: float

    @property
    def peak(self) -> float:
        return sum(self[:3]) + max(self[3:])


def other_policies(method: Method) -> list[Policy]:
    """List the models that read each batch besides the policy: a reference, or a teacher."""
    learner = method.learner
    return [x for x in (learner.reference, *learner.models) if isinstance(x, Policy)]


class Estimate:
    """The arithmetic of a built method's memory. Its models may be on the meta device."""

    def __init__(self, method: Method, settings: TrainSettings, target: Target) -> None:
        self.method, self.settings, self.target = method, settings, target
        self.backend, policy, learner = backend_for(target.device), method.policy, method.learner
        self.token = TokenBytes.of(policy, self.backend)
        workloads = method.source.workload, method.source.held_out_workload
        self.step, self.held_out = (
            StepSizes.of(work, policy, target.processes, self.backend.decode_sequences)
            for work in workloads
        )
        self.pictures = PictureBytes.of(policy, list(filter(None, workloads)), target.bytes)

        own = weights.distinct([policy, learner.reference])
        rest = weights.distinct([learner.heads, *learner.models])
        share = 1 / target.processes if settings.planning.shard else 1
        self.models = share * weights.size(own) + weights.size(rest)
        # These are guesses: records may be short, and a reward's model may be on another device.
        self.extras = learner.held_bytes + weights.reward_bytes(method.source.models, self.backend)
        self.extras += self.pictures.kept
        self.gradient = share * weights.size(x for x in own if x.requires_grad)
        heads = [x for x in learner.heads.parameters() if x.requires_grad]
        self.gradient += weights.size(heads)
        self.largest_gradient = max((x.nbytes for x in own + heads if x.requires_grad), default=0)

    @property
    def least(self) -> float:
        """What the run is certain to take: the weights, their gradient and AdamW's state."""
        return self.models + 3 * self.gradient

    @property
    def samples(self) -> bool:
        """Whether this process samples, and not a server."""
        is_served = self.settings.flat().get("server")
        return bool(self.step.decoded or self.held_out.decoded) and not is_served

    @property
    def default_tokens(self) -> int:
        return max(self.backend.batch_tokens, 2 * self.step.longest_prompt)

    @property
    def cache_range(self) -> tuple[float, float]:
        """The KV cache's bytes for one sequence, and for all that could be decoded together."""
        steps = self.step, self.held_out
        one = max(x.longest for x in steps) + BLOCK_TOKENS
        cache, states = self.token.cache, 3 * self.token.state  # at work, copied, and kept
        return one * cache + states, max(x.cached * cache + x.decoded * states for x in steps)

    @property
    def cache_peak(self) -> float:
        """The most that the cache takes. It grows by doubling, but a CPU pays only for use."""
        return self.cache_range[1] * (1 if self.target.device.type == "cpu" else 2)

    def cache_room(self, choice: MemoryChoice) -> float:
        """Return the bytes that all else leaves for the KV cache."""
        held = sum(self.memory(choice)[:3])
        return (self.target.bytes - held) / _HOLES - self._sampling(choice)

    def memory(self, choice: MemoryChoice) -> MemoryUse:
        optimizer = 2 * self.gradient
        if self.settings.updates_per_step > 1 and 3 * self.gradient <= MOST_BYTES:
            optimizer += 3 * self.gradient
        cache = max(self.cache_range[0], min(self.cache_peak, choice.kv_cache_gb * GB))
        sampling = self._sampling(choice) + cache if self.samples else 0
        training = self._training(choice)
        phases = self._loading - optimizer, _HOLES * sampling, _HOLES * training
        held = _RUNTIME, self.models + self.extras, optimizer
        return MemoryUse(*held, *(max(x, 0) for x in phases))

    @cached_property
    def _loading(self) -> float:
        """The files that a CPU maps while it widens their weights to float32."""
        is_widened = (
            self.target.device.type == "cpu" and self.settings.policy.frozen_precision == "fp32"
        )
        return is_widened * weights.size(self.method.policy.parameters()) / 2

    def _sampling(self, choice: MemoryChoice) -> float:
        """Count what sampling holds besides its cache."""
        prefill = min(choice.max_batch_tokens, max(self.step.cached, self.held_out.cached))
        return max(prefill * self.token.forward, self.pictures.reading) + self._decoding

    @cached_property
    def _decoding(self) -> float:
        """The logits, and the copies of weights, that decoding needs."""
        policy, settings = self.method.policy, self.settings
        sequences = max(self.step.decoded, self.held_out.decoded)
        total = sequences * policy.codec.vocabulary * FLOAT * _SOFTMAX_COPIES
        if not isinstance(policy.path, FastPath):  # which makes logits for a whole prompt
            group = settings.flat().get("group_size", 1) * self.step.longest_prompt
            return total + group * policy.codec.vocabulary * FLOAT
        if settings.planning.shard:  # left to itself, a GPU gathers the weights only where they fit
            gathers = settings.planning.gather_for_sampling
            if not (gathers or (gathers is None and self.target.device.type == "cpu")):
                return total + weights.size(weights.gathered(policy))
            total += weights.size(policy.parameters())
        return total + weights.sampling_copies(policy, self.backend, sequences)

    def _training(self, choice: MemoryChoice) -> float:
        step, token = self.step, self.token
        tokens = step.pass_tokens(choice.max_batch_tokens)
        actions, checkpointing = round(tokens * step.action_share), choice.activation_checkpointing
        head = self._logits(tokens, actions) + self.method.learner.extra_bytes(actions)
        kept, backward = tokens * token.kept(checkpointing), tokens * token.backward(checkpointing)
        # As if each sequence of a pass had one picture, the largest.
        kept += self.pictures.training * math.ceil(tokens / max(step.longest, 1))
        # A matrix's gradient is made whole before it is added, and twice if it is tied.
        if tokens == step.tokens:  # one pass, whose activations go as the gradient comes
            total = max(kept + head, self.gradient) + self.largest_gradient + backward
        else:
            total = self.gradient + kept + max(head, backward) + 2 * self.largest_gradient
        for is_reference, forward, copies in self._readers:
            reading = tokens * forward + head
            if is_reference:  # it is done before the policy begins
                total = max(total, reading + copies)
            else:
                total = max(total, self.gradient + reading) + copies
        return total + self.pictures.reading + self._working + self._lasting

    @cached_property
    def _lasting(self) -> int:
        """Sampling's copies of weights, where a GPU keeps them for its graphs."""
        policy = self.method.policy
        if self.settings.planning.shard or not (self.samples and isinstance(policy.path, FastPath)):
            return 0
        copies = weights.lasting_copies(policy)
        return copies if copies <= self.backend.lasting_share * self.target.bytes else 0

    @cached_property
    def _readers(self) -> list[tuple[bool, int, int]]:
        """For each other policy: whether it is the reference, its bytes a token, and its copies."""
        reference = self.method.learner.reference
        return [
            (x is reference, TokenBytes.of(x, self.backend).forward, self._copies(x))
            for x in other_policies(self.method)
        ]

    @cached_property
    def _working(self) -> int:
        """The policy's working copies and, if it is sharded, what is gathered with its gradient."""
        whole = weights.gathered(self.method.policy) if self.settings.planning.shard else []
        trained = [x for x in whole if x.requires_grad]
        return self._copies(self.method.policy) + weights.size(whole + trained)

    def _copies(self, policy: Policy) -> int:
        is_fast = isinstance(policy.path, FastPath)
        return weights.training_copies(policy, keeps=not (is_fast and self.settings.planning.shard))

    def _logits(self, tokens: int, actions: int) -> float:
        policy, backend = self.method.policy, self.backend
        count, width = actions * policy.codec.vocabulary, policy.dtype.itemsize
        if not isinstance(policy.path, FastPath):  # which makes logits for every token
            return 2 * tokens * policy.codec.vocabulary * width + 5 * count * FLOAT
        softmax = min(count, backend.softmax_logits) * FLOAT * _SOFTMAX_COPIES
        return min(count, _HEAD_CHUNKS * backend.matmul_logits) * width + softmax
