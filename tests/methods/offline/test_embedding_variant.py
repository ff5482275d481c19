"""ILQL's `embedding` variant, and the check of Q on held-out rows."""

import random

import numpy as np
import pytest
import small_runs
import tiny
import torch

import afterword
from afterword import UsageError, make_experience
from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory, read_history
from afterword.doctor.learning import verdict
from afterword.methods.offline.q_heads import FILE_NAME, QHeads
from afterword.methods.offline.q_networks import Standardiser

TOKENIZER = tiny.tokenizer(tiny.LETTERS + "".join(map(chr, range(0x3B1, 0x3B1 + 40))))
SAMPLES, REWARDS = [("a", "bc"), ("a", "d"), ("hh", "e", "f", "gg")], [1, 2, 6]


def new_model():
    return tiny.model(vocab_size=len(TOKENIZER))


def train(folder, **settings):
    quiet = {"quiet": True, "report": False, "trackers": "none", "checkpoint_every": 0}
    data = {} if "data" in settings else {"samples": SAMPLES, "rewards": REWARDS}
    own = {"algorithm": "ilql", "steps": 1, "precision": "fp32", "device": "cpu"}
    live = {"model": new_model(), "tokenizer": TOKENIZER}
    return afterword.train(out=folder, **quiet | data | own | live | settings)


def heads_of(run):
    return QHeads.load(run.folder / FILE_NAME, torch.device("cpu"))


def plain_q(heads, network, hidden):
    """Q for the whole vocabulary, as [N, vocabulary]."""
    states = (hidden - heads.standardiser.mean) / (heads.standardiser.variance + 1e-6).sqrt()
    features, rows = network.first(states).relu(), network.rows(heads.embeddings.float())
    return features @ rows.T * 2 / rows.shape[1] + network.shared(features), states


@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        ({}, "embedding"),
        ({"tau": 0.7}, "paper"),
        ({"ilql_variant": "paper"}, "paper"),
        ({"model": tiny.model(), "tokenizer": tiny.tokenizer()}, "paper"),
    ],
)
def test_which_variant_a_run_takes(tmp_path, settings, variant):
    run = train(tmp_path, **settings)
    assert run.settings["ilql_variant"] == heads_of(run).variant == variant
    assert ("cql_scale" in run.settings) == (variant == "paper")


def test_a_stored_run_that_names_no_variant_resumes_as_the_papers(tmp_path):
    train(tmp_path, ilql_variant="paper", checkpoint_every=1, target_alpha=1)
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace('ilql_variant = "paper"\n', ""))
    assert "ilql_variant" not in config.read_text()
    assert heads_of(train(tmp_path, steps=2, resume=True)).variant == "paper"


def test_a_dry_run_plans_the_heads_without_weights(tmp_path):
    for part in (new_model(), TOKENIZER):
        part.save_pretrained(tmp_path / "model")
    plan = train(tmp_path / "run", model=tmp_path / "model", tokenizer=None, dry_run=True)
    assert plan["fits"] and not (tmp_path / "run").exists()


def test_a_pair_is_held_out_whole(tmp_path):
    watch, pair = tiny.Watch(), {"prompt": "a", "chosen": "b", "rejected": "c"}
    run = train(tmp_path, data=[pair] * 300, prompts_per_step=540, callbacks=[watch])
    assert run.metrics["eval/q/samples"] == 60 and len({x.row for x in watch.batches[0]}) == 270


def test_the_papers_settings_are_refused(tmp_path):
    with pytest.raises(UsageError, match="cql_scale would be ignored"):
        train(tmp_path, ilql_variant="embedding", cql_scale=0.1)


@pytest.mark.parametrize("max_batch_tokens", [1, 100])
def test_the_gradient_is_the_written_out_loss(tmp_path, max_batch_tokens):
    """At the third step, as Q starts at 0. The model barely moves, and is only cloned."""
    settings = {"prompts_per_step": 3, "lr": 1e-12, "value_lr": 0.01, "target_alpha": 0.5}
    heads, watch = heads_of(train(tmp_path / "before", steps=2, **settings)), tiny.Watch()
    run = train(
        tmp_path / "run", steps=3, max_batch_tokens=max_batch_tokens, callbacks=[watch], **settings
    )
    model, total, seen = new_model(), 0, []
    for e in make_experience(SAMPLES, REWARDS, TOKENIZER):
        output = model(torch.tensor([e.ids]), output_hidden_states=True)
        seen.append(hidden := output.hidden_states[-1][0, e.action_indices].detach())
        taken = range(len(e.actions)), e.actions
        for network in heads.online:
            q, states = plain_q(heads, network, hidden)
            total += (q[taken] - e.rewards[-1]).square().sum()
        target = torch.minimum(*(plain_q(heads, x, hidden)[0][taken] for x in heads.targets))
        total += 0.5 * (target - heads.value(states)[:, 0]).square().sum()
        total -= output.logits[0, e.action_indices].log_softmax(-1)[taken].sum()
    (total / 9).backward()
    assert run.metrics["loss"] == pytest.approx(total.item() / 9, rel=1e-4)
    assert tiny.relative_gap(watch.gradients[-1], tiny.flat_gradient(model)) < 1e-4
    whole = torch.cat([tiny.flat_gradient(model), tiny.flat_gradient(heads)])
    assert run.metrics["grad_norm"] == pytest.approx(whole.norm().item(), rel=1e-4)
    variance, mean = torch.var_mean(torch.cat(seen), 0, correction=0)
    torch.testing.assert_close(heads.standardiser.mean, mean)
    torch.testing.assert_close(heads.standardiser.variance, variance)
    actions = [x for e in make_experience(SAMPLES, REWARDS, TOKENIZER) for x in e.actions]
    assert heads.embeddings[actions].float().mean(0).abs().max() < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_the_standardiser_pools_its_batches(seed):
    torch.manual_seed(seed)
    batches, standardiser = torch.randn(4, 50, 3) * 3 + 20 * torch.randn(4, 1, 3), Standardiser(3)
    for count, batch in enumerate(batches, 1):
        standardiser.move(standardiser.moments(batch) / len(batch), 1 / count)
    variance, mean = torch.var_mean(standardiser(batches.flatten(0, 1)), 0, correction=0)
    torch.testing.assert_close([mean, variance], [torch.zeros(3), torch.ones(3)], atol=1e-3, rtol=0)


@torch.no_grad()
def test_guidance_is_the_formula_among_the_likeliest_tokens(tmp_path):
    heads = heads_of(train(tmp_path, steps=4, value_lr=0.01))
    hidden, logits = torch.randn(5, 32), torch.randn(5, len(TOKENIZER))
    (one, states), (other, _) = (plain_q(heads, target, hidden) for target in heads.targets)
    expected = logits + 30 * (torch.minimum(one, other) - heads.value(states))
    for top_k, kept in ((20, 50), (60, 60), (1000, len(TOKENIZER))):
        is_likely = logits >= logits.topk(kept).values[:, -1:]
        found = heads.guided(30, top_k, logits, hidden)
        torch.testing.assert_close(found, expected.where(is_likely, -torch.inf), atol=1e-4, rtol=0)


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    settings = {"checkpoint_every": 2, "lr": 0.01, "prompts_per_step": 2, "target_alpha": 1}
    train(tmp_path / "whole", steps=4, **settings)
    train(tmp_path / "parts", steps=2, **settings)
    train(tmp_path / "parts", steps=4, resume=True, **settings)
    small_runs.assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_guidance_follows_true_scores_and_shuffled_ones_are_reported(tmp_path, capsys, is_shuffled):
    generator = random.Random(0)
    texts = ["".join(generator.choices("abcd", k=4)) for _ in range(320)]
    scores = [text.count("a") for text in texts]
    if is_shuffled:
        generator.shuffle(scores)
    data = [
        {"prompt": "h", "completion": x, "reward": r} for x, r in zip(texts, scores, strict=True)
    ]
    watch = tiny.Watch()
    run = train(tmp_path, data=data, steps=40, lr=0.01, value_lr=3e-3, callbacks=[watch])
    assert len({x.row for batch in watch.batches for x in batch}) == 320 - 32
    assert run.metrics["eval/q/samples"] == 32
    assert ("Q explains nothing" in capsys.readouterr().err) == is_shuffled
    assert (verdict(read_history(run.folder))[0] is False) == is_shuffled
    if not is_shuffled:
        asked = {"model": run.folder, "prompt": "h", "samples": 30, "max_new_tokens": 4}
        plain, guided = (
            sum(x["completion"].count("a") for x in afterword.generate(**asked, guidance=guidance))
            for guidance in (0, 4)
        )
        assert guided > 2 * plain


@pytest.mark.parametrize("variant", ["embedding", "paper"])
def test_the_correlation_is_of_each_samples_mean_q(tmp_path, variant):
    rows = {"data": small_runs.SCORED, "eval_data": small_runs.SCORED, "max_batch_tokens": 12}
    run = train(tmp_path, **rows, steps=3, lr=0, value_lr=0.003, ilql_variant=variant)
    heads, means, scores = heads_of(run), [], [row["reward"] for row in small_runs.SCORED]
    samples = [(row["prompt"], row["completion"]) for row in small_runs.SCORED]
    for e in make_experience(samples, scores, TOKENIZER):
        hidden = run.model.model(torch.tensor([e.ids])).last_hidden_state[0, e.action_indices]
        q = heads.target_taken(heads.states(hidden), heads.actions(torch.tensor(e.actions)))
        means.append(q.amin(0).mean().item())
    expected = np.corrcoef(means, scores)[0, 1]
    assert run.metrics["eval/q/correlation"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("correlations", "samples", "words"),
    [
        ([0, 0.1], 100, None),  # too early
        ([0, 0.1, 0.1], 100, "Check that the scores"),
        ([0, 0.1, 0.1], 1000, None),
        ([0, 0.1, 0.1], 5, None),
        ([0, 0.6, 0.1], 100, "It did at step 50"),
        ([0, 0.0, 0.6], 100, None),
    ],
)
def test_when_q_counts_as_uninformative(tmp_path, correlations, samples, words):
    lines = [
        {"step": 50 * i, "q/correlation": x, "q/samples": samples}
        for i, x in enumerate(correlations)
    ]
    found = findings(RunHistory(tmp_path, {"algorithm": "ilql", "steps": 500}, [], lines))
    assert [words in x.message for x in found] == ([True] if words else [])
