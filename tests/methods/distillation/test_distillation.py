"""Distillation's two forms, and a teacher beside a reward."""

from functools import partial

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from afterword import UsageError
from afterword import objectives as ops
from afterword.methods.distillation.head_kl import summed_kl
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy


@pytest.fixture
def distill(train):
    return partial(train, algorithm="distill", teacher=tiny.model(seed=1), reward=None)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("granite", {"logits_scaling": 3.0, "vocab_size": tiny.VOCABULARY + 5}),
        ("gptj", {"rotary_dim": 4}),  # its head has a bias
    ],
)
def test_the_chunked_kl_equals_the_plain_one(monkeypatch, kind, options):
    rows, results = tiny.ragged_rows(), []
    teacher = Policy(tiny.model(seed=1), tiny.tokenizer(), fast=False)
    targets = teacher.outputs(rows).logits(slice(None)).detach() * 2
    for fast in (True, False):
        policy = Policy(tiny.perturbed(kind, **options), tiny.tokenizer(), fast=fast)
        if kind != "gptj":
            assert isinstance(policy.path, FastPath) == fast
        monkeypatch.setattr(type(policy.path.backend), "matmul_logits", 50 * tiny.VOCABULARY)
        monkeypatch.setattr(type(policy.path.backend), "softmax_logits", 16 * tiny.VOCABULARY)
        with policy.fixed_weights():
            kl = summed_kl(policy, policy.outputs(rows), targets.__getitem__, 0.7)
            (0.3 * kl).backward()
        results.append((kl.item(), tiny.flat_gradient(policy)))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    assert tiny.relative_gap(results[0][1], results[1][1]) < 1e-5


@pytest.mark.parametrize("form", ["advantage", "k2"])
@given(seed=st.integers(0, 2**16), size=st.integers(2, 9))
def test_the_sampled_form_has_the_full_forms_expected_gradient(form, seed, size):
    """Each token of the vocabulary is a row, weighted by its probability."""
    generator = torch.Generator().manual_seed(seed)
    logits, teacher = 2 * torch.randn(2, size, generator=generator, dtype=torch.float64)
    logits = logits.clone().requires_grad_()
    logprobs, graded = logits.log_softmax(0)[:, None], teacher.log_softmax(0)[:, None]
    sampled, mask = logprobs.detach(), torch.ones(size, 1, dtype=torch.bool)
    if form == "k2":  # as KLPO has it
        losses = ops.kl_estimate(logprobs, graded, mask, "k2")
    else:
        given = {"old_logprobs": sampled, "advantages": graded - sampled, "response_mask": mask}
        losses = ops.token_losses(ops.PRESETS["dapo"].objective, logprobs=logprobs, **given)
    (expected,) = torch.autograd.grad((sampled.exp() * losses).sum(), logits)
    (full,) = torch.autograd.grad(ops.reverse_kl(logits, teacher), logits)
    torch.testing.assert_close(expected, full, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("algorithm", ["dapo", "klpo"])
def test_a_teacher_beside_a_reward_adds_the_sampled_forms_gradient(train, algorithm):
    teacher, settings = tiny.model(seed=1), {"algorithm": algorithm, "steps": 1}
    alone, taught = train(**settings), train(teacher=teacher, teacher_coef=0.4, **settings)
    rows, student = taught.watch.batches[0], Policy(tiny.model(), tiny.tokenizer(), fast=False)
    logprobs = student(rows).logprobs
    gaps = (logprobs - Policy(teacher, tiny.tokenizer(), fast=False)(rows).logprobs).detach()
    (0.4 * (gaps * logprobs).sum() / (len(gaps) if algorithm == "dapo" else len(rows))).backward()
    added = taught.watch.gradients[0] - alone.watch.gradients[0]
    assert tiny.relative_gap(added, tiny.flat_gradient(student)) < 1e-4
    assert taught.metrics["teacher/kl"] == pytest.approx(gaps.mean().item(), abs=1e-5)
    assert taught.metrics["time/teacher"] > 0
    read = [row.prompt_ids + row.response_ids for row in rows]
    prefixes = {ids[:end] for ids in read for end in range(1, len(ids))}
    assert taught.metrics["tokens/teacher"] == len(prefixes)


def test_the_student_nears_its_teacher_on_held_out_prompts(distill):
    teacher = tiny.fixed_logits_model([float(i % 4) for i in range(tiny.VOCABULARY)])
    weights = {name: x.clone() for name, x in teacher.state_dict().items()}
    run = distill(teacher=teacher.train(), eval_data=["ba", "dc", "h1"], steps=20, lr=1e-2)
    first, last = run.evaluations
    assert last["teacher/kl"] < first["teacher/kl"] / 4 and "reward/mean" not in last
    assert teacher.training and all(
        p.requires_grad and p.grad is None for p in teacher.parameters()
    )
    torch.testing.assert_close(teacher.state_dict(), weights, rtol=0, atol=0)


def test_a_model_that_is_its_own_teacher_is_at_its_goal(distill):
    model = tiny.model()
    assert abs(distill(model=model, teacher=model, steps=1).metrics["loss"]) < 1e-6


def test_a_reward_is_measured_and_changes_nothing(distill):
    plain, scored = distill(), distill(reward=tiny.noise, max_batch_tokens=9)
    assert scored.metrics["reward/mean"] > 0 and plain.metrics["reward/mean"] is None
    assert tiny.relative_gap(scored.watch.gradients[0], plain.watch.gradients[0]) < 1e-5


@pytest.mark.parametrize(
    ("letters", "message"),
    [(tiny.LETTERS[::-1], "id 7 is 'a' for the model"), ("abc", "it has 10 tokens")],
)
def test_a_teacher_with_another_vocabulary_is_refused(distill, tmp_path, letters, message):
    for part in (tiny.model(), tiny.tokenizer(letters)):
        part.save_pretrained(tmp_path / "teacher")
    with pytest.raises(UsageError, match=f"has another vocabulary: {message}"):
        distill(teacher=tmp_path / "teacher")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": None}, "teacher is missing"),
        ({"algorithm": "dapo"}, "give --algorithm distill"),
        ({"kl_coef": 0.1}, "kl_coef would be ignored"),
        ({"teacher_coef": 2}, "teacher_coef would be ignored"),
        ({"algorithm": "klpo", "teacher": None, "teacher_coef": 2}, "it needs a teacher"),
        ({"teacher": tiny.model(max_position_embeddings=11)}, "reads 11 tokens at most"),
    ],
)
def test_bad_settings_are_refused(distill, settings, message):
    with pytest.raises(UsageError, match=message):
        distill(**settings)


def test_a_resume_refuses_another_teacher(tmp_path):
    given = {"algorithm": "distill", "reward": None, "checkpoint_every": 1, "resume": True}
    tiny.train(tmp_path, teacher=tiny.model(seed=1), **given)
    with pytest.raises(UsageError, match="is not the teacher that this run began with"):
        tiny.train(tmp_path, teacher=tiny.model(seed=2), steps=3, **given)
