"""The sampler's distribution, its endings and its random streams."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword.conformance import assert_mean_close
from afterword.model.policy import Policy
from afterword.sampling.draw import draw, truncated
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.sampling.top_tokens import TopTokens


def requests(count, prompt=(8, 9)):
    return [SampleRequest(prompt, (0, index)) for index in range(count)]


def favouring(*tokens):
    return tiny.fixed_logits_model([30.0 * (i in tokens) for i in range(tiny.VOCABULARY)])


def test_draws_follow_the_softmax_across_blocks():
    generator = torch.Generator().manual_seed(0)
    logits = torch.full((700,), -torch.inf)
    support = torch.tensor([0, 255, 256, 300, 699])
    logits[support] = torch.tensor([0.0, 1.0, -1.0, 0.5, 0.2])
    uniforms = 1 - torch.rand(8000, 2, generator=generator, dtype=torch.float64)
    tokens = draw(logits.expand(8000, -1), uniforms).tokens
    assert_mean_close(torch.nn.functional.one_hot(tokens, 700), logits.softmax(-1))


@given(st.lists(st.sampled_from([2.0**-53, 0.5, 1.0]), min_size=2, max_size=2), st.integers(1, 598))
def test_a_token_of_probability_zero_is_never_drawn(uniforms, token):
    logits = torch.full((1, 600), -torch.inf)
    logits[0, token] = 3.0
    drawn = draw(logits, torch.tensor([uniforms], dtype=torch.float64))
    assert (drawn.tokens.item(), drawn.logprobs.item(), drawn.entropies.item()) == (token, 0, 0)


def test_the_far_tail_is_reachable():
    """Each tail token has 2e-9 of the mass, which a float32 running sum would lose."""
    logits = torch.full((1, 50_000), -20.0)
    logits[0, 0] = 0
    assert draw(logits, torch.ones(1, 2, dtype=torch.float64)).tokens.item() == 49_999


def test_top_k_and_top_p():
    logits = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    kept = lambda *limits: truncated(logits, *limits).isfinite()[0].tolist()  # noqa: E731
    assert kept(1, None) == [False, True, False, False]
    assert kept(None, 0.7) == [False, True, False, True]
    assert kept(None, 0.8) == kept(3, None) == [False, True, True, True]


@pytest.mark.parametrize("fast", [True, False])
def test_a_sample_does_not_depend_on_its_batch_mates(fast):
    policy = Policy(tiny.model("gpt2"), tiny.tokenizer(), fast=fast)
    batch = [*requests(3), *requests(2, prompt=tuple(range(7, 27)))]
    together = [row.response_ids for row in PolicySampler(policy).sample(batch, SamplingParams(12))]
    assert together == [
        PolicySampler(policy).sample([one], SamplingParams(12))[0].response_ids for one in batch
    ]
    assert len(set(together)) == 5


def test_only_cuda_copies_a_recorders_tensors_without_waiting(monkeypatch):
    """Elsewhere, as on MPS, nothing says when such a copy has arrived."""
    to, waits = torch.Tensor.to, []

    def watched(tensor, *given, **options):
        if given == ("cpu",):
            waits.append(not options.get("non_blocking"))
        return to(tensor, *given, **options)

    sampler = PolicySampler(Policy(tiny.model(), tiny.tokenizer()))
    monkeypatch.setattr(torch.Tensor, "to", watched)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    sampler.sample(requests(1), SamplingParams(2, recorder=TopTokens(2)))
    assert waits and all(waits)


def test_pad_equal_to_eos_hides_nothing():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<eos>"
    policy = Policy(favouring(7, 2), tokenizer)
    rows = PolicySampler(policy).sample(requests(32, prompt=(5, 2, 6)), SamplingParams(4))
    row = next(row for row in rows if row.response_ids == (7, 2))
    assert (row.prompt_ids, row.finish, row.completion) == ((5, 2, 6), "eos", "a")
    assert len(policy([row]).logprobs) == 2

    model = tiny.model()
    whole = model(torch.tensor([[5, 2, 6, 7]])).logits[0, 2:].log_softmax(-1)[[0, 1], [7, 2]]
    torch.testing.assert_close(Policy(model, tokenizer)([row]).logprobs, whole)


def test_every_eos_id_ends_a_row(train):
    model = favouring(7, 3)
    model.generation_config.eos_token_id = [2, 3]
    run = train(model=model, max_new_tokens=40, steps=1)
    assert run.metrics["length/truncated"] == 0
    for row in run.watch.batches[0]:
        assert row.finish == "eos" and row.response_ids == (7,) * len(row.completion) + (3,)


@pytest.mark.parametrize("fast", [True, False])
def test_head_rows_with_no_token_are_neither_sampled_nor_scored(fast):
    model = tiny.fixed_logits_model([0.0] * 15 + [50.0])
    policy = Policy(model, tiny.tokenizer("abcde"), fast=fast)
    rows = PolicySampler(policy).sample(requests(16), SamplingParams(6))
    assert max(token for row in rows for token in row.response_ids) < 12
    assert torch.allclose(policy(rows).logprobs.exp(), torch.tensor(1 / 12))


def test_the_generation_config_does_not_leak_in(train):
    model = tiny.fixed_logits_model(torch.linspace(0, 1, tiny.VOCABULARY).tolist())
    model.generation_config.top_k, model.generation_config.repetition_penalty = 1, 1.3
    run = train(model=model, steps=1, max_new_tokens=1, group_size=500, lr=0)
    first = torch.tensor([row.response_ids[0] for row in run.watch.batches[0]])
    expected = model.lm_head.bias.detach().softmax(-1)
    assert_mean_close(torch.nn.functional.one_hot(first, tiny.VOCABULARY), expected)
    assert (run.folder / "model" / "model.safetensors").exists()


def test_stop_strings_end_a_row_and_stay_in_it():
    policy = Policy(favouring(7, 8), tiny.tokenizer())
    for row in PolicySampler(policy).sample(requests(8), SamplingParams(40, stop=("ab", "bbb"))):
        assert row.finish == "eos" and row.completion.endswith(("ab", "bbb"))
        assert "ab" not in row.completion[:-1] and len(row.response_ids) == len(row.completion)


def test_greedy_equals_transformers_generate():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    ids = tokenizer("abc", return_tensors="pt")["input_ids"]
    expected = model.generate(ids, max_new_tokens=8, do_sample=False)[0, 3:]
    (line,) = afterword.generate(
        model=model,
        tokenizer=tokenizer,
        prompt="abc",
        temperature=0,
        max_new_tokens=8,
        precision="fp32",
        device="cpu",
    )
    assert line["completion"] == tokenizer.decode([i for i in expected if i not in (0, 2)])


def test_exactly_one_bos_for_chat_and_plain_rows(train):
    tokenizer = tiny.tokenizer(add_bos=True, template="{{ bos_token }}" + tiny.TEMPLATE)
    data = ["ab", "<bos>ab", [{"role": "user", "content": "ab"}]]
    for row in train(tokenizer=tokenizer, data=data).watch.batches[0]:
        assert row.prompt_ids[0] == 1 and row.prompt_ids.count(1) == 1


class TestLongPrompts:
    data = ("ab",) * 49 + ("abcdefgh" * 2 + "1234",)

    def test_refused_by_row_before_training(self, train, tmp_path):
        with pytest.raises(afterword.UsageError, match=r"Row 50 .* 20 tokens.* limit is 8"):
            train(data=self.data, max_prompt_tokens=8)
        assert not list(tmp_path.iterdir())

    @pytest.mark.parametrize(("policy", "longest"), [("drop", 2), ("cut", 8)])
    def test_dropped_or_cut_with_a_count(self, train, capsys, policy, longest):
        run = train(data=self.data, max_prompt_tokens=8, long_prompts=policy, prompts_per_step=50)
        assert "1 of 50 prompts" in capsys.readouterr().err
        assert max(len(row.prompt_ids) for row in run.watch.batches[0]) == longest
        assert run.metrics["mismatch/max"] < 1e-4

    def test_the_context_limits_prompt_and_completion_together(self, train):
        with pytest.raises(afterword.UsageError, match=r"Row 50 .* Lower max_new_tokens"):
            train(data=self.data, max_new_tokens=240)
