"""The engine, as a user's own loop calls it."""

import copy
import json
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import chats
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword import Trajectory, UsageError, objectives

STORED = Path(__file__).with_name("saved")


def engine(model=None, **settings):
    model = tiny.model() if model is None else model
    defaults = {"precision": "fp32", "device": tiny.DEVICE, "max_grad_norm": 0}
    if not isinstance(model, str | Path):
        defaults["tokenizer"] = tiny.tokenizer()
    return afterword.Engine(model=model, **defaults | settings)


def scored(own, prompts=tiny.PROMPTS[:3], reward=tiny.noise, group_size=4):
    batch = own.sample(prompts, group_size=group_size, max_new_tokens=6)
    for trajectory, score in zip(batch, reward([x.completion for x in batch]), strict=True):
        trajectory.reward = score
    return batch


def plain_logprobs(model, trajectory):
    """By transformers' own forward pass, on this sequence alone."""
    ids = torch.tensor([trajectory.prompt_ids + trajectory.response_ids], device=model.device)
    logits = model(ids).logits[0, len(trajectory.prompt_ids) - 1 : -1] / trajectory.temperature
    every = logits.log_softmax(-1).gather(1, ids[0, len(trajectory.prompt_ids) :, None])[:, 0]
    return every[list(trajectory.rows[0].action_offsets)]


def weighted(trajectory, logprobs):
    return (trajectory.reward - 0.5) * logprobs.exp().sum() + logprobs.mean().square()


def train_step(own):
    batch = scored(own)
    own.forward_backward(batch, afterword.policy_loss("dapo", batch))
    return own.optim_step()


@pytest.mark.parametrize(
    "settings",
    [{}, {"fast_path": False}, {"max_batch_tokens": 9}, {"activation_checkpointing": True}],
    ids=str,
)
def test_log_probs_and_the_gradient_equal_those_of_transformers(settings):
    plain = tiny.perturbed("qwen2").to(tiny.DEVICE)
    own = engine(copy.deepcopy(plain), **settings)
    first = own.sample(tiny.PROMPTS[:3], group_size=2, max_new_tokens=5, temperature=0.7)
    batch = first + own.sample(
        [own.observe(x, " 1?") for x in first], max_new_tokens=4, temperature=0.7
    )
    for number, trajectory in enumerate(batch):
        trajectory.reward = number / 7
    expected = [plain_logprobs(plain, x) for x in batch]
    torch.testing.assert_close(own.logprobs(batch), expected, atol=2e-5, rtol=0)
    sampled = [torch.tensor(x.sampler_logprobs, device=tiny.DEVICE) for x in batch]
    torch.testing.assert_close(sampled, expected, atol=2e-5, rtol=0)
    (loss := sum(map(weighted, batch, expected))).backward()
    total = own.forward_backward(batch[:5], weighted) + own.forward_backward(batch[5:], weighted)
    assert total == pytest.approx(loss.item(), rel=1e-5)
    assert tiny.relative_gap(tiny.flat_gradient(own.model), tiny.flat_gradient(plain)) < 1e-5


@given(st.lists(st.lists(st.integers(7, 9), min_size=1, max_size=5), min_size=2, max_size=6))
def test_a_loss_on_the_whole_batch_has_the_gradient_of_transformers(responses):
    plain = tiny.model(num_hidden_layers=1).to(tiny.DEVICE)
    own = engine(copy.deepcopy(plain), fast_path=False, max_batch_tokens=8)
    batch = [Trajectory(prompt_ids=(7, 8), response_ids=tuple(x)) for x in responses]
    batch.append(batch[0])

    def ranking(sums):
        return (sums * torch.arange(len(sums), device=sums.device)).logsumexp(0) - sums[0]

    (loss := ranking(torch.stack([plain_logprobs(plain, x).sum() for x in batch]))).backward()
    value = own.forward_backward_batch(batch, lambda table, mask: ranking((table * mask).sum(1)))
    assert value == pytest.approx(loss.item(), abs=1e-4)
    gradients = tiny.flat_gradient(own.model), tiny.flat_gradient(plain)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("algorithm", ["dapo", "grpo", "rloo", "gspo", "reinforce_pp"])
def test_a_presets_loss_gives_the_gradient_of_the_built_in_loop(train, algorithm):
    run = train(algorithm=algorithm, kl_coef=0.1, steps=2, max_grad_norm=0)
    own = engine(lr=1e-3, reference=True)
    for batch, expected in zip(run.watch.batches, run.watch.gradients, strict=True):
        reference = own.logprobs(batch, reference=True)
        loss = afterword.policy_loss(algorithm, batch, ref_logprobs=reference, kl_coef=0.1)
        own.forward_backward(batch, loss)
        assert tiny.relative_gap(tiny.flat_gradient(own.model), expected) < 2e-3
        own.optim_step()


def test_a_second_update_is_clipped_against_the_first_ones_policy():
    own = engine(lr=0.02)
    batch = scored(own)
    old, loss = own.logprobs(batch), afterword.policy_loss("dapo", batch)
    own.forward_backward(batch, loss)
    own.optim_step()
    new, mask = own.logprobs(batch), afterword.trajectory.action_mask(batch).to(tiny.DEVICE)
    rewards = torch.tensor([x.reward for x in batch], device=tiny.DEVICE)
    groups = torch.tensor([x.group for x in batch], device=tiny.DEVICE)
    expected = afterword.loss_function("dapo")(
        logprobs=afterword.trajectory.padded(torch.cat(new), mask),
        old_logprobs=afterword.trajectory.padded(torch.cat(old), mask),
        advantages=objectives.group_advantages(rewards, groups),
        response_mask=mask,
    )
    for each in (loss, afterword.policy_loss("dapo", batch, old_logprobs=old)):
        assert own.forward_backward(batch, each) == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_it_learns_with_no_rate_given(lora_rank):
    own = engine(tiny.model(initializer_range=0.02, num_hidden_layers=1), lora_rank=lora_rank)

    def held_out():
        return fmean(x.reward for x in scored(own, ["h1", "2g"], tiny.share_of_a, 64))

    before = held_out()
    for _ in range(25):
        batch = scored(own, reward=tiny.share_of_a, group_size=8)
        own.forward_backward(batch, afterword.policy_loss("dapo", batch))
        own.optim_step()
    assert held_out() > 1.5 * before


def test_written_trajectories_train_at_the_supervised_rate_or_the_one_given():
    own, batch = engine(), [Trajectory(prompt_ids=(7,), response_ids=(8, 9))]
    rates = []
    for lr in (None, 0.5, None):
        own.forward_backward(batch, lambda _, logprobs: -logprobs.sum())
        rates.append(own.optim_step(lr)["lr"])
    assert rates == [0.0019, 0.5, 0.0019]


def test_samples_come_prompt_by_prompt_and_each_call_draws_anew():
    own, tokenizer = engine(), tiny.tokenizer()
    chat, ids = [{"role": "user", "content": "ab"}], tokenizer("ab")["input_ids"]
    first, second = (own.sample(["ab", chat, ids], group_size=2, max_new_tokens=9) for _ in "12")
    texts = ["ab", "<turn><unk>:ab<eos><turn>a:", "ab"]
    assert [own.tokenizer.decode(x.prompt_ids) for x in first[::2]] == texts
    assert [x.group for x in first] == [0, 0, 1, 1, 2, 2]
    assert len({x.response_ids for x in first + second}) > 9
    again = engine().sample(["ab", chat, ids], group_size=2, max_new_tokens=9)
    assert [x.response_ids for x in again] == [x.response_ids for x in first]


def test_a_chats_second_turn_has_the_ids_of_its_template():
    tokenizer = chats.tokenizer("smollm2", "<|im_end|>")
    own = engine(chats.model(tokenizer), tokenizer=tokenizer, chat=True, system_prompt="Be brief.")
    (first,) = own.sample(["Hi"], max_new_tokens=1)
    for ending in ((), (tokenizer.eos_token_id,)):
        reply = (*tokenizer("yes", add_special_tokens=False)["input_ids"], *ending)
        said = [{"role": "assistant", "content": "yes"}]
        observed = own.observe(replace(first, response_ids=reply, messages=said), "More")
        whole = [*first.prompt, *said, {"role": "user", "content": "More"}]
        expected = tokenizer.apply_chat_template(whole, add_generation_prompt=True)["input_ids"]
        assert list(observed.prompt_ids + observed.response_ids) == expected
        assert observed.action_ids == reply


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_saved_engine_opens_as_a_model_and_resumes_exactly(model_folder, tmp_path, lora_rank):
    own = engine(model_folder, lora_rank=lora_rank, chat=True, stop="h")
    own.save(tmp_path / "saved")  # which a later save replaces
    train_step(own)
    folder = own.save(tmp_path / "saved", optimizer=True)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder).to(tiny.DEVICE)
    resumed = engine(model_folder, lora_rank=lora_rank, chat=True, stop="h")
    assert resumed.restore(folder) == 1
    (sample,) = engine(folder).sample(["ab"], max_new_tokens=5)
    assert sample.prompt == [{"role": "user", "content": "ab"}]
    torch.testing.assert_close(own.logprobs([sample])[0], plain_logprobs(plain, sample))
    assert [train_step(own) for _ in "12"] == [train_step(resumed) for _ in "12"]
    torch.testing.assert_close(own.model.state_dict(), resumed.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("version", sorted(x.name for x in STORED.glob("*")))
def test_what_an_earlier_version_saved_resumes_and_a_newer_one_is_refused(version, tmp_path):
    folder = shutil.copytree(STORED / version, tmp_path / "saved")
    own = engine(folder, device="cpu")
    assert own.restore(folder) == 2
    assert train_step(own) == pytest.approx(
        json.loads((folder / "next.json").read_text()), rel=1e-3
    )
    file = folder / "engine.json"
    file.write_text(re.sub(r"(format_version\W+)\d+", r"\g<1>99", file.read_text()))
    with pytest.raises(UsageError, match=r"engine format 99.*Upgrade"):
        own.restore(folder)


def foreign():
    tokenizer = tiny.tokenizer(tiny.LETTERS[::-1])
    return engine(tokenizer=tokenizer).sample(["ab"], max_new_tokens=2)


def step_twice(own, batch):
    own.forward_backward(batch, weighted)
    own.optim_step()
    own.optim_step()


def step_after_a_failure(own, batch):
    own.forward_backward(batch, weighted)
    with pytest.raises(ZeroDivisionError):
        own.forward_backward(batch, lambda *_: 1 / 0)
    assert not len(tiny.flat_gradient(own.model))
    own.optim_step()


MISUSES = [
    (lambda own, _: own.optim_step(), "no gradient to step with"),
    (step_twice, "no gradient to step with"),
    (step_after_a_failure, "no gradient to step with"),
    (lambda own, x: own.forward_backward(x, lambda _, y: y.repeat(2)), r"scalar.*the shape \["),
    (lambda own, x: own.forward_backward(x, lambda _, y: y.sum().item()), "scalar tensor"),
    (lambda own, x: own.forward_backward(x, lambda _, y: y.sum().detach()), "has no gradient"),
    (lambda own, x: own.forward_backward_batch(x, lambda y, _: y), "for the batch it returned"),
    (lambda own, _: own.forward_backward(foreign(), weighted), "0 comes from another tokenizer"),
    (lambda own, _: own.logprobs(foreign()), "another tokenizer"),
    (lambda own, _: own.sample(foreign()), "another tokenizer"),
    (lambda own, _: own.sample([[7, 9999]], max_new_tokens=1), "ids outside this tokenizer"),
    (lambda own, x: own.logprobs([replace(x[0], response_ids=())]), "no action"),
    (lambda own, x: own.logprobs([x[0], replace(x[1], temperature=2)]), "each temperature"),
    (lambda own, x: own.logprobs(x, reference=True), "reference=True"),
    (lambda own, x: own.logprobs(x[0]), "a list of trajectories"),
    (lambda own, _: own.sample("ab"), "a list of prompts"),
    (lambda own, _: own.sample(["ab"], group_size=0), "group_size cannot be 0"),
    (lambda own, _: own.sample(["ab"], max_new_tokens=999), "Prompt 0 has 2 tokens"),
    (lambda own, _: own.save(Path(__file__).parent), "files that no engine saved"),
    (lambda own, _: own.restore(Path(__file__).parent), "optimizer=True"),
    (lambda _, x: afterword.policy_loss("ppo", x), "no critic"),
    (lambda _, x: afterword.policy_loss("dapo", x, kl_coef=1), "ref_logprobs="),
    (lambda _, x: afterword.policy_loss("dapo", [replace(x[0], reward=None)]), "its `reward`"),
    (lambda *_: engine(group_size=2), "Unknown setting 'group_size'"),
]


@pytest.mark.parametrize(("misuse", "message"), MISUSES, ids=[x for _, x in MISUSES])
def test_misuse_is_refused(misuse, message):
    own = engine(fast_path=False)
    with pytest.raises(UsageError, match=message):
        misuse(own, scored(own, ["ab"], group_size=2))


def test_the_keywords_are_those_of_the_settings():
    maker = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_keywords.py"))
    assert maker["FILE"].read_text() == maker["source"]()
