"""A pass that runs out of memory is split, and the update stays the same."""

import itertools
from types import SimpleNamespace

import pytest
import small_runs
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from afterword import RunError
from afterword.distributed.group import ProcessGroup
from afterword.engine import passes as batching
from afterword.engine.micro_batches import MicroBatcher
from afterword.model.packing import micro_batches
from afterword.trajectory import Trajectory


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def failing_backward(monkeypatch, passes, after):
    """Make these backward passes fail once `after` weights have their gradient."""
    numbers, add_gradient, reached = itertools.count(), batching.add_gradient, []

    def faulty(loss, finished):
        if next(numbers) not in passes:
            return add_gradient(loss, finished)
        from afterword.engine.partial_gradient import _leaves

        counter, before = itertools.count(), len(finished)
        hooks = [
            weight.register_hook(lambda _: fail() if next(counter) == after else None)
            for weight in _leaves(loss)
            if weight not in finished
        ]
        try:
            add_gradient(loss, finished)
        finally:
            reached.append(len(finished) - before)
            for hook in hooks:
                hook.remove()

    monkeypatch.setattr(batching, "add_gradient", faulty)
    return reached


def assert_same_first_step(ours, theirs):
    assert tiny.relative_gap(ours.watch.gradients[0], theirs.watch.gradients[0]) < 1e-5
    for name in ("loss", "entropy", "grad_norm", "tokens/trained"):
        value, wanted = ours.metrics.get(name), theirs.metrics.get(name)
        assert value == (None if wanted is None else pytest.approx(wanted, rel=1e-3, abs=1e-6))


@pytest.mark.parametrize(
    ("name", "settings", "passes"),
    [
        ("ppo", {"update_epochs": 1, "max_batch_tokens": 40}, {1}),  # onto an earlier gradient
        ("dapo-lora", {"reward": tiny.noise, "activation_checkpointing": True}, {0}),
        ("klpo", {"updates_per_batch": 1}, {0}),
        ("ilql", {"prompts_per_step": 6}, {0, 1}),  # and then its first half
        ("memory", {}, {0}),
    ],
)
def test_a_failure_halfway_through_a_backward_pass(tmp_path, monkeypatch, name, settings, passes):
    whole = small_runs.train(name, tmp_path / "whole", steps=1, **settings)
    reached = failing_backward(monkeypatch, passes, after=5)
    split = small_runs.train(name, tmp_path / "split", steps=1, **settings)
    assert reached == [5] * len(passes)
    assert_same_first_step(split, whole)


def test_forward_passes_shrink_until_they_fit_and_stay_so(train, caplog):
    failures = []

    def limit(_, inputs):
        if inputs[0].shape[1] > 30:
            failures.append(inputs[0].shape[1])
            fail()

    def start_limiting(run, _):
        run.model.model.layers[1].register_forward_pre_hook(limit)

    settings = {"algorithm": "ppo", "kl_coef": 0.1, "steps": 1}
    hook = small_runs.afterword.Callback()
    hook.on_batch = start_limiting
    split = train(callbacks=[hook], **settings)
    assert 1 <= len(failures) <= 3  # while measuring; the passes that train then fit at once
    assert_same_first_step(split, train(**settings))


def test_one_sample_that_does_not_fit_ends_the_run(train, monkeypatch):
    failing_backward(monkeypatch, range(100), after=0)
    with pytest.raises(RunError, match=r"Out of memory.*activation-checkpointing"):
        train()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 3))
def test_pairs_stay_together(lengths, limit, size):
    rows = [
        Trajectory(prompt_ids=(i,) * length, response_ids=(side,) * (10 - length))
        for i, length in enumerate(lengths)
        for side in range(2)
    ]
    policy = SimpleNamespace(
        device="cpu",
        shards=None,
        parameters=lambda: iter([torch.zeros(1)]),
        micro_batches=lambda part: micro_batches(part, limit, True),
    )
    batchers = [MicroBatcher(rows, policy, ProcessGroup(rank, size), (), 2) for rank in range(size)]
    parts = [part for x in batchers for part in x.own_parts(range(len(rows)))]
    assert [i for part in parts for i in part] == list(range(len(rows)))
    for part in parts:
        assert len(part) % 2 == 0
        assert len(part) == 2 or len(policy.micro_batches([rows[i] for i in part])) == 1
