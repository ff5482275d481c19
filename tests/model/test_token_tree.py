"""Sharing at every token, against the plain path, which shares nothing."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import small_runs
import tiny
import torch
from comparing import assert_same, fast_and_plain
from hypothesis import given, settings
from hypothesis import strategies as st

from afterword.methods.distillation.head_kl import summed_kl
from afterword.model.backends.cpu.backend import CpuBackend
from afterword.model.forward.head import Head
from afterword.model.packing import PackedBatch, distinct_tokens, micro_batches
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.sampling.top_tokens import TopTokens
from afterword.trajectory import Row, Trajectory, rows_of

MODELS = {
    "kernels": ("llama", {"head_dim": 32}),
    "torch's attention": ("gpt2", {}),
    "window and caps": (
        "gemma2",
        {"sliding_window": 4, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    ),
}


@st.composite
def episodes(draw):
    """Each goes on from any token of an earlier one, for any number of turns, or for none."""

    def ids(shortest):
        return tuple(draw(st.lists(st.integers(7, 9), min_size=shortest, max_size=4)))

    made = []
    for _ in range(draw(st.integers(2, 8))):
        prompt, response, is_action, earlier = ids(1), (), (), ()
        if made and draw(st.integers(0, 4)):
            other = draw(st.sampled_from(made))
            cut = draw(st.integers(1, 20))
            prompt, earlier = other.prompt_ids, other.earlier
            response, is_action = other.response_ids[:cut], other.is_action[:cut]
        for _ in range(draw(st.integers(0 if response else 1, 3))):
            observation, action = ids(0) if response else (), ids(1)
            if response and draw(st.integers(0, 4)) == 4:  # the context is rewritten
                earlier += (Row(prompt, response, is_action),)
                prompt, response, is_action, observation = prompt + observation, (), (), ()
            response += observation + action
            is_action += (False,) * len(observation) + (True,) * len(action)
        row = Row(prompt, response, is_action)
        made.append(Trajectory(**row._asdict(), earlier=earlier, temperature=0.7))
    return draw(st.permutations(made))


def contexts(trajectories):
    """Every distinct sequence of tokens that the model has to read."""
    read = [row.prompt_ids + row.response_ids[:-1] for row in rows_of(trajectories)]
    return {ids[: end + 1] for ids in read for end in range(len(ids))}


def contexts_of_actions(trajectories):
    rows = rows_of(trajectories)
    return {x.prompt_ids + x.response_ids[:offset] for x in rows for offset in x.action_offsets}


@settings(max_examples=40)
@given(trajectories=episodes())
def test_each_prefix_is_packed_once_and_sees_just_its_own_tokens(trajectories):
    rows = rows_of(trajectories)
    batch = PackedBatch([(row.prompt_ids, row.response_ids[:-1]) for row in rows])
    assert len(batch.ids) == len(contexts(trajectories)) == distinct_tokens(rows)
    for row, path in zip(rows, batch.paths, strict=True):
        assert tuple(batch.ids[i] for i in path) == row.prompt_ids + row.response_ids[:-1]
        for position, place in enumerate(path):
            assert batch.positions[place] == position
            assert [j for j in range(place + 1) if place < batch.ends[j]] == path[: position + 1]


@given(trajectories=episodes(), limit=st.integers(3, 40))
def test_micro_batches_keep_every_row_and_are_as_full_as_their_limit_lets_them(trajectories, limit):
    parts = micro_batches(trajectories, limit, shared=True)
    assert [index for part in parts for index in part] == list(range(len(trajectories)))
    for part in parts:
        assert len(contexts(trajectories[part[0] : part[-1] + 1])) <= limit or len(part) == 1
    for part in parts[:-1]:
        assert len(contexts(trajectories[part[0] : part[-1] + 2])) > limit


def test_a_pass_does_not_take_any_number_of_equal_rows():
    rows = [Trajectory(prompt_ids=(7,), response_ids=(8,) * 10)] * 100
    assert max(map(len, micro_batches(rows, 10, shared=True))) < 20


@pytest.fixture(scope="module", params=MODELS)
def policies(request):
    kind, options = MODELS[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuBackend, "block_tokens", 6)
        patch.setattr(CpuBackend, "matmul_logits", 5 * tiny.VOCABULARY)
        patch.setattr(CpuBackend, "softmax_logits", 2 * tiny.VOCABULARY)
        yield fast_and_plain(lambda: tiny.perturbed(kind, **options), False, torch.float32)


@settings(max_examples=15)
@given(trajectories=episodes())
def test_log_probs_entropies_and_gradients_are_those_without_sharing(policies, trajectories):
    fast, plain = policies
    before = fast.path.tokens_computed
    assert_same(fast, plain, trajectories)
    assert fast.path.tokens_computed - before == len(contexts(trajectories))


@settings(max_examples=6)
@given(trajectories=episodes())
def test_so_is_all_else_that_a_loss_may_read(policies, trajectories):
    results = []
    for policy in policies:
        policy.zero_grad()
        torch.manual_seed(0)
        with policy.fixed_weights():
            outputs = policy.outputs(trajectories)
            ids = torch.randint(7, 10, (len(outputs.hidden), 4))  # with repeats
            teacher = outputs.logits(slice(None)).detach().log_softmax(-1).flip(-1)
            values = [
                outputs.hidden,
                outputs.score(ids, 0.7, False).logprobs,
                outputs.logits(slice(1, 9)).log_softmax(-1),
                summed_kl(policy, outputs, teacher.__getitem__, 0.7),
            ]
            sum((x * torch.randn(x.shape)).sum() for x in values).backward()
        results.append((values, tiny.flat_gradient(policy)))
    (ours, our_gradient), (theirs, their_gradient) = results
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    assert tiny.relative_gap(our_gradient, their_gradient) < 1e-4


def test_each_context_of_an_action_has_one_row_of_logits(policies, monkeypatch):
    rows, shaped, sizes = tiny.ragged_rows(), Head.shaped, []
    rows += [replace(row, response_ids=(*row.response_ids, 7)) for row in rows[2:]]

    def counted(head, raw, temperature):
        sizes.append(len(raw))
        return shaped(head, raw, temperature)

    monkeypatch.setattr(Head, "shaped", counted)
    policies[0](rows)
    assert sum(sizes) == len(contexts_of_actions(rows))


SAMPLED = {
    "llama": {"head_dim": 32},
    "gpt2": {},
    "lfm2": tiny.HYBRIDS["lfm2"],  # whose recurrent states part when the tokens do
}


@pytest.mark.parametrize("kind", SAMPLED)
def test_a_group_draws_what_its_samples_would_alone_from_one_row_for_each_prefix(kind, monkeypatch):
    fast, plain = fast_and_plain(lambda: tiny.model(kind, **SAMPLED[kind]), False, torch.float32)
    requests = [SampleRequest((7, 8 + i % 2), (i,)) for i in range(16)]
    sampling, logits, sizes = SamplingParams(6, 0.3, recorder=TopTokens(2)), Head.logits, []

    def counted(head, hidden):
        sizes.append(len(hidden))
        return logits(head, hidden)

    monkeypatch.setattr(Head, "logits", counted)
    rows = PolicySampler(fast).sample(requests, sampling)
    assert 2 * 6 < sum(sizes) == len(contexts_of_actions(rows)) < 0.7 * 16 * 6
    for row, request in zip(rows, requests, strict=True):
        (alone,) = PolicySampler(plain).sample([request], sampling)
        assert row.response_ids == alone.response_ids
        assert row.sampler_logprobs == pytest.approx(alone.sampler_logprobs, abs=1e-4)
        torch.testing.assert_close(row.record.tensors, alone.record.tensors, atol=1e-4, rtol=0)


def test_equal_sequences_keep_their_own_settings():
    policy, _ = fast_and_plain(tiny.model, False, torch.float32)

    def third_is(token):
        return lambda logits, drawn: logits + 99 * (len(drawn) == 2) * torch.eye(len(logits))[token]

    request, greedy = SampleRequest((7, 8), (0,)), SamplingParams(4, 0.0)
    first, second, *_ = PolicySampler(policy).sample([request], greedy)[0].response_ids
    own = [replace(greedy, forbidden={first: [second]})]
    own += [greedy, replace(greedy, max_new_tokens=2), SamplingParams(4, 0.01), greedy]
    own += [replace(greedy, adjust=third_is(token)) for token in (11, 12)]
    sampler = PolicySampler(policy)
    with sampler.serving():
        futures = [sampler.submit(request, sampling) for sampling in own]
        for future in futures:
            sampler.wait([future])
    alone = [PolicySampler(policy).sample([request], sampling)[0] for sampling in own]
    assert [x.result().response_ids for x in futures] == [x.response_ids for x in alone]
    assert [x.response_ids[2] for x in alone[-2:]] == [11, 12]


class Echo:
    """Three turns, whose observations depend on the actions alone."""

    def reset(self):
        self.turn = 0

    def step(self, action):
        self.turn += 1
        return action[:1] + "?", tiny.noise([action])[0], self.turn == 3


LOSSES = {
    "token-level": {"algorithm": "dapo", "entropy_coef": 0.01},
    "sequence-level": {"algorithm": "gspo", "update_epochs": 2},
    "klpo": {"algorithm": "klpo", "updates_per_batch": 2},
    "klpo with logits": {"algorithm": "klpo", "updates_per_batch": 2, "correction": "full"},
    "distill": {"algorithm": "distill", "reward": None},
}


def assert_same_runs(**given):
    """Train one step with sharing and one without, and return the first."""
    given = {"steps": 1, "lr": 1e-5} | given
    with tempfile.TemporaryDirectory() as folder:
        shared, plain = (
            tiny.train(Path(folder, str(fast)), fast_path=fast, **given) for fast in (True, False)
        )
    for ours, theirs in zip(shared.watch.batches[0], plain.watch.batches[0], strict=True):
        assert ours.rows == theirs.rows
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=1e-4)
    assert shared.watch.gradients
    for ours, theirs in zip(shared.watch.gradients, plain.watch.gradients, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()
    assert shared.metrics["loss"] == pytest.approx(plain.metrics["loss"], abs=1e-4)
    assert 0 < shared.metrics["tokens/computed"] < plain.metrics["tokens/computed"]
    return shared


@pytest.mark.parametrize("loss", LOSSES)
@settings(max_examples=3)
@given(seed=st.integers(0, 99), temperature=st.floats(0.15, 0.3), has_turns=st.booleans())
def test_a_confident_policys_step_is_the_one_without_sharing(loss, seed, temperature, has_turns):
    given = {"group_size": 6, "max_new_tokens": 3, "seed": seed, "temperature": temperature}
    given |= {"env": Echo} if has_turns else {}
    given |= {"teacher": tiny.model(seed=1)} if loss == "distill" else {}
    rows = assert_same_runs(**given | LOSSES[loss]).watch.batches[0]
    assert len(contexts_of_actions(rows)) < 0.7 * sum(len(row.action_ids) for row in rows)


texts = st.text("ab", min_size=1, max_size=4)


@settings(max_examples=4)
@given(pairs=st.lists(st.tuples(texts, texts, st.text("ab", max_size=3)), min_size=3, max_size=3))
def test_so_is_a_step_on_pairs_that_begin_alike(pairs):
    data = [{"prompt": x, "chosen": y + z + "c", "rejected": y} for x, y, z in pairs]
    run = assert_same_runs(**small_runs.METHODS["dpo"] | {"data": data, "eval_data": data})
    assert run.metrics["tokens/computed"] == len(contexts(run.watch.batches[0]))


def test_a_confident_policys_run_resumes_bit_for_bit(tmp_path):
    given = {"temperature": 0.2, "env": Echo, "max_new_tokens": 3, "steps": 3}
    small_runs.train("grpo", tmp_path / "whole", **given)
    small_runs.train("grpo", tmp_path / "parts", **given | {"steps": 1})
    small_runs.train("grpo", tmp_path / "parts", resume=True, **given)
    small_runs.assert_same_run(tmp_path / "parts", tmp_path / "whole")
