"""Checks for any device. The pretend device and `make gpu-check` both run them."""

import contextlib
from unittest import mock

import small_runs
import tiny
import torch

from afterword.model.backends import choose
from afterword.model.backends.reference.backend import Backend
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler


def sampler_gap(policy, tokens=24):
    """The mean gap between the log-probs that the sampler reports and the trainer's."""
    requests = [SampleRequest(row.prompt_ids, (i,)) for i, row in enumerate(tiny.ragged_rows())]
    rows = PolicySampler(policy).sample(requests, SamplingParams(tokens))
    sampled = torch.tensor([x for row in rows for x in row.sampler_logprobs])
    return float((policy(rows).logprobs.detach().cpu() - sampled).abs().mean())


def gradient_gap(method, folder, device):
    """The relative gap of two steps' gradients from those of plain torch on the CPU, in float32."""

    def gradients(name, device):
        # Adam turns rounding in a near-zero gradient into a whole step, so keep the steps small.
        run = small_runs.train(method, folder / name, device=device, steps=2, lr=1e-6)
        return torch.cat(run.watch.gradients)

    with Backend(torch.device("cpu")).full_precision():
        ours = gradients("device", device)
        with mock.patch.dict(choose._BACKENDS, cpu=Backend):
            return tiny.relative_gap(ours, gradients("reference", "cpu"))


def resumes_exactly(method, folder, device, **settings):
    """Whether a run that breaks at its second step ends with an unbroken run's weights and logs."""
    settings = {"device": device, "steps": 3, "checkpoint_every": 3} | settings
    whole, broken = folder / "whole", folder / "broken"
    small_runs.train(method, whole, **settings)
    with contextlib.suppress(ZeroDivisionError):
        crash = small_runs.on("on_batch", 2, small_runs.crash)
        small_runs.train(method, broken, callbacks=[crash], **settings)
    assert [path.name for path in broken.glob("checkpoints/step-*")] == ["step-000001"]
    small_runs.train(method, broken, resume=True, **settings)
    ours, theirs = small_runs.weights(broken), small_runs.weights(whole)
    has_same_weights = all(torch.equal(ours[name], weight) for name, weight in theirs.items())
    return has_same_weights and small_runs.logs(broken) == small_runs.logs(whole)
