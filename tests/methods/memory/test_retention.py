"""The KL term that keeps the model's replies to unrelated queries."""

import re

import chats
import pytest
import small_runs
import tiny
import torch
from test_memory import BASE, plain_reading

from afterword.engine.optimizer import Optimizer
from afterword.methods.memory.networks import FILE_NAME, Memory
from afterword.methods.memory.policy import MemoryPolicy
from afterword.methods.memory.retention import Retention
from afterword.model.policy import Policy

SUPERVISED = BASE | {"stages": [{"method": "supervised"}], "prompts_per_step": 5}


@pytest.mark.parametrize("max_batch_tokens", [1, 4096])
def test_the_term_adds_the_written_out_gradient(train, monkeypatch, max_batch_tokens):
    started = train(**SUPERVISED, lr=0.02, retain_coef=0).folder
    sample, step, replies, gradients = Retention.replies, Optimizer.step, [], []

    def watched(optimizer, number):
        gradients.append(torch.cat([gradient.flatten() for gradient in optimizer._gradients()]))
        return step(optimizer, number)

    monkeypatch.setattr(Optimizer, "step", watched)
    monkeypatch.setattr(Retention, "replies", lambda *a: replies.extend(sample(*a)) or replies)
    options = SUPERVISED | {"model": started, "steps": 1, "max_batch_tokens": max_batch_tokens}
    train(**options, retain_coef=0)
    run = train(**options, retain_coef=3)

    model, memory, terms = tiny.model(), Memory.load(started / FILE_NAME), []
    memory_policy = MemoryPolicy(Policy(model, tiny.tokenizer(), fast=False), memory, {})
    for reply in replies:
        ids = torch.tensor([reply.prompt_ids + reply.response_ids])
        taken = range(len(reply.prompt_ids) - 1, ids.shape[1] - 1), reply.response_ids
        own = model(ids).logits[0].log_softmax(-1)[taken].detach()
        with plain_reading(memory_policy, [reply])([0], [ids.shape[1]]):
            ratio = (model(ids).logits[0].log_softmax(-1)[taken] - own).exp()
        terms.append(ratio - 1 - ratio.log())
    (3 * (kl := torch.cat(terms).mean())).backward()
    assert len(replies) == 2 and kl > 0.01
    assert run.metrics["retain/kl"] == pytest.approx(kl.item(), rel=1e-3)
    assert tiny.relative_gap(gradients[1] - gradients[0], tiny.flat_gradient(memory)) < 1e-3


def test_a_run_resumes_exactly_in_the_middle_of_its_chats(tmp_path):
    """The model trains, so sampling them again would give others."""
    settings = {"retain_coef": 1, "steps": 3, "resume": True}
    small_runs.train("memory", tmp_path / "whole", **settings)
    crash = small_runs.on("on_gradient", 3, small_runs.crash)
    with pytest.raises(ZeroDivisionError):
        small_runs.train("memory", tmp_path / "parts", callbacks=[crash], **settings)
    small_runs.train("memory", tmp_path / "parts", **settings)
    small_runs.assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_chat_model_writes_the_queries_and_has_the_term_by_default(train, monkeypatch):
    tokenizer, sample, replies = chats.tokenizer("smollm2", "<|im_end|>"), Retention.replies, []
    monkeypatch.setattr(Retention, "replies", lambda *a: replies.extend(sample(*a)) or replies)
    chat = SUPERVISED | {"model": chats.model(tokenizer), "tokenizer": tokenizer, "steps": 1}
    assert train(**chat, system_prompt="ab").metrics["retain/kl"] < 1e-6
    opening, closing = "system\nab<|im_end|>\n<|im_start|>user\n", "<|im_start|>assistant\n"
    prompts = {tokenizer.decode(reply.prompt_ids) for reply in replies}
    assert len(prompts) == 2 and all(opening in x and x.endswith(closing) for x in prompts)
    assert "retain/kl" not in train(**chat, retain_coef=0).metrics
    in_full = {"stages": [{"method": "supervised", "lr": {"model": 1e-3}}]}
    assert train(**chat | in_full).settings["retain_coef"] == 0


def test_a_run_from_before_the_terms_resumes_without_them(tmp_path):
    tokenizer = chats.tokenizer("smollm2", "<|im_end|>")
    chat = SUPERVISED | {"model": chats.model(tokenizer), "tokenizer": tokenizer}
    tiny.train(tmp_path, **chat, steps=1, retain_coef=0, checkpoint_every=1)
    config = tmp_path / "config.toml"
    config.write_text(re.sub("(retain|unlikelihood)_coef.*", "", config.read_text()))
    run = tiny.train(tmp_path, **chat, steps=2, resume=True)
    assert "retain/kl" not in run.metrics and run.settings["unlikelihood_coef"] == 0
