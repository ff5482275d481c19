"""Comparing a policy with one on the plain path."""

import peft
import tiny
import torch
from hypothesis import strategies as st

from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.trajectory import Trajectory


@st.composite
def ragged_batches(draw, longest):
    """Groups of rows after a common prefix, each part of any length up to `longest`.

    A response may begin as an earlier one of its group does, be a prefix of it, or equal it.
    """

    def ids(shortest):
        length, token = draw(st.integers(shortest, longest)), st.integers(0, tiny.VOCABULARY - 1)
        return tuple(draw(st.lists(token, min_size=length, max_size=length)))

    prefix = ids(1)
    prompts = [prefix + ids(0) for _ in range(draw(st.integers(1, 3)))]
    rows = []
    for prompt in prompts:
        responses = [ids(1)]
        for _ in range(draw(st.integers(0, 3))):
            start = draw(st.sampled_from(responses))[: draw(st.integers(0, longest))]
            responses.append(start + ids(0 if start else 1))
        rows += [Trajectory(prompt_ids=prompt, response_ids=x) for x in responses]
    return rows


def fast_and_plain(new_model, lora, dtype):
    pair = []
    for fast in (True, False):
        model = new_model()
        if lora:
            config = peft.LoraConfig(
                r=4,
                target_modules="all-linear",
                init_lora_weights=False,
                fan_in_fan_out=model.config.model_type == "gpt2",
            )
            model = peft.get_peft_model(model, config)
        pair.append(Policy(model, tiny.tokenizer(), dtype if fast else torch.float32, fast=fast))
    return pair


def scored(policy, rows):
    policy.zero_grad()
    scores = policy(rows, entropy=True)
    weights = torch.randn(2, len(scores.logprobs), generator=torch.Generator().manual_seed(1))
    weights = weights.to(scores.logprobs.device)
    (scores.logprobs @ weights[0] + scores.entropies @ weights[1]).backward()
    return scores, {n: p.grad for n, p in policy.named_parameters() if p.requires_grad}


def assert_same(fast, plain, rows, rtol=1e-4):
    (ours, our_grads), (theirs, their_grads) = scored(fast, rows), scored(plain, rows)
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.entropies, theirs.entropies, atol=1e-4, rtol=0)
    whole = torch.cat([grad.flatten() for grad in their_grads.values()]).norm()
    for name, grad in their_grads.items():
        # A key's bias has a gradient of zero, but for rounding.
        assert (our_grads[name] - grad).norm() <= rtol * max(grad.norm(), 1e-3 * whole), name


def assert_sampler_matches(policy, plain, tokens=20):
    requests = [SampleRequest(row.prompt_ids, (0, i)) for i, row in enumerate(tiny.ragged_rows())]
    rows = PolicySampler(policy).sample(requests, SamplingParams(tokens, temperature=0.8))
    expected = plain(rows, entropy=True)
    reported = [x for row in rows for x in row.sampler_logprobs]
    entropies = [x for row in rows for x in row.sampler_entropies]
    torch.testing.assert_close(torch.tensor(reported), expected.logprobs.cpu(), atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.tensor(entropies), expected.entropies.cpu(), atol=1e-4, rtol=0)
    return rows
