"""KLPO with real models: the small API, the training loop, replay and the store."""

import dataclasses
import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch

import afterword
from afterword import UsageError, klpo
from afterword.methods.klpo import integrity
from afterword.methods.klpo import loss as klpo_loss
from afterword.methods.klpo.buffer import Buffer
from afterword.methods.klpo.store import Store


def collect_one(model, **options):
    generator = torch.Generator().manual_seed(0)
    settings = {"max_new_tokens": 5, "temperature": 0.8, "name": "mine", "generator": generator}
    return klpo.collect(model, [8, 9], lambda ids: 0.7, **settings | options)


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return tiny.flat_gradient(model)


@pytest.mark.parametrize("route", ["token", "sequence"])
def test_moment_equals_full_on_a_stale_rollout(route):
    model = tiny.model("gptj", rotary_dim=4).double()
    torch.nn.init.normal_(model.lm_head.requires_grad_(False).bias)
    dense, moment = collect_one(model), collect_one(model, correction="moment", head=model.lm_head)
    assert dense.response_ids == moment.response_ids
    with torch.no_grad():
        model.transformer.wte.weight.mul_(1.5)
    losses = (
        klpo.loss(model, dense, route=route),
        klpo.loss(model, moment, route=route, head=model.lm_head),
    )
    torch.testing.assert_close(*losses, atol=1e-10, rtol=0)
    torch.testing.assert_close(*(gradient(model, loss) for loss in losses), atol=1e-10, rtol=0)


def test_the_small_api_refuses_what_would_be_wrong():
    model = tiny.model()
    with pytest.raises(UsageError, match="requires_grad off"):
        collect_one(model, correction="moment", head=model.lm_head)
    moment = collect_one(model, correction="moment", head=model.lm_head.requires_grad_(False))
    with pytest.raises(UsageError, match="cannot give the correction full"):
        klpo.loss(model, moment, correction="full")
    with pytest.raises(UsageError, match="one set of draws"):
        klpo.loss(model, collect_one(model, correction="stratified_safe"), route="sequence")
    with pytest.raises(UsageError, match="tokens to choose from"):
        klpo.loss(tiny.model(vocab_size=40), collect_one(model))
    model.lm_head.weight[0, 0] += 1
    with pytest.raises(UsageError, match="'mine' was recorded with another output head"):
        klpo.loss(model, moment, head=model.lm_head)
    capped = tiny.model("gemma2", final_logit_softcapping=2.0).requires_grad_(False)
    with pytest.raises(UsageError, match="not scaled or capped"):
        collect_one(capped, correction="moment", head=capped.lm_head)
    with pytest.raises(UsageError, match="training mode"):
        collect_one(model.train())


def with_q(change):
    def changed(rollout):
        q = change(rollout.record.tensors["q"].clone(), rollout.response_ids[0])
        return {"record": dataclasses.replace(rollout.record, tensors={"q": q})}

    return changed


def without(q, action):
    q[0, action] = 0
    return q / q.sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": None}, "no sampler version"),
        ({"finish": None}, "no ending"),
        ({"reward": math.inf}, "reward"),
        ({"temperature": 0.0}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"prompt_ids": ()}, "empty"),
        ({"response_ids": ()}, "empty"),
        ({"prompt_ids": (8.0,)}, "not integers"),
        ({"prompt_ids": (999,)}, "within the vocabulary"),
        ({"sampler_logprobs": (-math.inf,) * 5}, "probability zero"),
        (with_q(lambda q, _: 2 * q), "not normalised"),
        (with_q(lambda q, _: 2 * q - q.roll(1, 1)), "negative"),
        (
            with_q(lambda q, _: q[:, 1:] / q[:, 1:].sum(1, keepdim=True)),
            "as long as the vocabulary",
        ),
        (with_q(lambda q, _: q[1:]), "as long as its response"),
        (with_q(without), "probability zero"),
    ],
)
def test_nonsense_is_refused_even_with_a_right_digest(change, reason):
    rollout = collect_one(tiny.model())
    changed = dataclasses.replace(rollout, **(change(rollout) if callable(change) else change))
    with pytest.raises(UsageError, match="'mine' is refused: its digest"):
        klpo.verify(changed)
    with pytest.raises(UsageError, match=f"'mine' is refused: .*{reason}"):
        klpo.verify(integrity.sealed(changed))


KLPO = {"algorithm": "klpo", "group_size": 1, "prompts_per_step": 5, "steps": 1, "temperature": 0.8}
PUBLISHED = {"baseline": "none", "normalize_advantages": False, "klpo_beta": 0.1}


@pytest.mark.parametrize("route", ["token", "sequence"])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_training_has_the_small_apis_gradient_on_stale_rollouts(train, route, kind):
    options = {"final_logit_softcapping": 3.0} if kind == "gemma2" else {}
    weights = []

    class Weights(afterword.Callback):
        def on_gradient(self, run):
            weights.append({key: value.clone() for key, value in run.model.state_dict().items()})

    settings = KLPO | {
        "klpo_route": route,
        "correction": "full",
        "updates_per_batch": 2,
        "max_sampler_kl": 9,
        **PUBLISHED,
    }
    run = train(
        model=tiny.model(kind, **options), record="dense", callbacks=[Weights()], **settings
    )
    model = tiny.model(kind, **options)
    model.load_state_dict(weights[1])
    losses = [klpo.loss(model, integrity.sealed(row), route=route) for row in run.watch.batches[0]]
    expected = gradient(model, sum(losses) / 5)
    assert run.metrics["replay/kl"] > 1e-3 and run.metrics["replay/ess"] < 1
    assert tiny.relative_gap(run.watch.gradients[1], expected) < 1e-4
    for other in ({"record": "hidden", "max_batch_tokens": 12}, {"fast_path": False}):
        ours = train(model=tiny.model(kind, **options), **settings | other).watch.gradients[1]
        assert tiny.relative_gap(ours, expected) < 1e-3


@pytest.mark.parametrize("route", ["token", "sequence"])
@pytest.mark.parametrize("decays", [True, False])
def test_beta_falls_with_each_rollouts_own_age(train, monkeypatch, route, decays):
    model, sample, drawn = tiny.model(), Buffer.sample, []

    class Weights(afterword.Callback):
        def on_gradient(self, run):
            model.load_state_dict(run.model.state_dict())

    monkeypatch.setattr(Buffer, "sample", lambda *a: drawn.append(sample(*a)) or drawn[-1])
    replay = {"steps": 3, "updates_per_batch": 2, "max_sampler_kl": 9, "klpo_beta_decay": decays}
    settings = KLPO | PUBLISHED | replay | {"klpo_route": route, "record": "dense"}
    run = train(callbacks=[Weights()], **settings)
    rollouts = [integrity.sealed(entry.rollout) for entry in drawn[-1]]
    assert len({x.version for x in rollouts}) > 1
    betas = [0.1 / (3 - x.version) if decays else 0.1 for x in rollouts]
    losses = [
        klpo.loss(model, x, route=route, beta=b) for x, b in zip(rollouts, betas, strict=True)
    ]
    assert tiny.relative_gap(run.watch.gradients[-1], gradient(model, sum(losses) / 5)) < 1e-4


@pytest.mark.parametrize("tokens", [1, 16])
def test_an_automatic_beta_follows_the_entropy_of_a_completion(train, tokens):
    settings = KLPO | {"updates_per_batch": 2, "max_sampler_kl": 9, "max_new_tokens": tokens}
    auto = train(**settings)
    entropy = -sum(sum(x.sampler_logprobs) for x in auto.watch.batches[0]) / 5
    assert (entropy < 15) == (tokens == 1)
    beta = 1 if tokens == 1 else 225 / entropy**2
    assert auto.metrics["replay/beta"] == pytest.approx(beta)
    same, other = (train(**settings, klpo_beta=x).watch.gradients[1] for x in (beta, 2 * beta))
    assert tiny.relative_gap(auto.watch.gradients[1], same) < 1e-5
    assert tiny.relative_gap(auto.watch.gradients[1], other) > 1e-2


@pytest.mark.parametrize("route", ["token", "sequence"])
@pytest.mark.parametrize("kl_coef", [0, 0.5])
def test_under_lora_the_default_is_moment_and_equals_full(train, route, kl_coef):
    settings = KLPO | {
        "klpo_route": route,
        "lora_rank": 4,
        "updates_per_batch": 2,
        "kl_coef": kl_coef,
    }
    moment = train(model=tiny.model("granite", logits_scaling=2.0), **settings)
    full = train(model=tiny.model("granite", logits_scaling=2.0), correction="full", **settings)
    assert (moment.settings["correction"], moment.settings["record"]) == ("moment", "moment")
    assert moment.watch.batches[0][0].record.tensors["mu"].shape[1] == 32
    assert tiny.relative_gap(moment.watch.gradients[1], full.watch.gradients[1]) < 1e-3


@pytest.mark.parametrize("correction", ["stratified_safe", "topk"])
def test_a_whole_vocabulary_of_ids_is_exact_in_any_chunks(train, monkeypatch, correction):
    full = train(**KLPO, correction="full").watch
    monkeypatch.setattr(klpo_loss, "CHUNK_LOGITS", 4 * tiny.VOCABULARY)
    run = train(**KLPO, correction=correction, budget=tiny.VOCABULARY)
    assert run.settings["record"] == "sparse" and run.metrics["mismatch/max"] < 1e-4
    assert tiny.relative_gap(run.watch.gradients[0], full.gradients[0]) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"correction": "mc", "klpo_route": "sequence", "baseline": "running"},
        {"correction": "binary", "baseline": "leave_one_out"},
    ],
)
def test_one_rollout_a_prompt_is_enough_to_learn(train, settings):
    run = train(
        **KLPO | {"steps": 25, "prompts_per_step": 24},
        **settings,
        reward=tiny.share_of_a,
        lr=0.01,
        eval_data=["ba", "dc"],
        eval_samples=16,
    )
    assert run.evaluations[-1]["reward/mean"] > run.evaluations[0]["reward/mean"] + 0.3


def test_replay_has_defaults_of_its_own_which_give_way_to_settings(train):
    names = "klpo_route", "baseline", "normalize_advantages", "klpo_beta"
    names += "klpo_beta_decay", "correction"

    def chosen(**settings):
        in_effect = train(**KLPO, **settings).settings
        return tuple(in_effect[name] for name in names)

    published = "token", "none", False, 0.1, False, "stratified_safe"
    assert chosen() == published
    assert chosen(updates_per_batch=2) == ("sequence", "leave_one_out", True, "auto", True, "full")
    assert chosen(updates_per_batch=2, **dict(zip(names, published, strict=True))) == published
    assert chosen(updates_per_batch=2, budget=4)[-1] == "stratified_safe"
    assert chosen(updates_per_batch=2, correction="mc", budget=1)[0] == "token"


def test_replay_does_not_depend_on_the_rewards_scale_or_offset(train):
    def gradients(scale, offset, **settings):
        def reward(completions):
            return [scale * x + offset for x in tiny.noise(completions)]

        replay = {"updates_per_batch": 2, "steps": 2, "reward": reward}
        return torch.cat(train(**KLPO | replay | settings).watch.gradients)

    usual = gradients(10, 0)
    assert tiny.relative_gap(gradients(1000, -70), usual) < 1e-2
    assert tiny.relative_gap(gradients(10, 0, normalize_advantages=False), usual) > 0.5
    assert not gradients(0, 0.1)[: len(usual) // 4].abs().max() > 1e-4


def test_the_buffer_keeps_its_limits(train):
    def last(**settings):
        return train(**KLPO | {"steps": 4, "updates_per_batch": 3, "lr": 1e-4} | settings).metrics

    assert (
        last()["replay/size"],
        last(max_age=0)["replay/size"],
        last(buffer_size=7)["replay/size"],
    ) == (20, 5, 7)
    assert last(max_age=0)["replay/age"] == 0 < last()["replay/age"]
    assert last(max_reuse=2, max_age=0)["updates"] == 2
    assert last(max_sampler_kl=1e-4, lr=0.05)["updates"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"correction": "moment"}, "head that does not train"),
        ({"correction": "full", "budget": 4}, "budget would be ignored"),
        ({"correction": "full", "record": "sparse"}, "cannot give"),
        ({"correction": "mc", "budget": 1, "klpo_route": "sequence"}, "budget of 2"),
        ({"max_age": 3}, "max_age would be ignored"),
        ({"clip_high": 0.3}, "ignored by the algorithm klpo"),
    ],
)
def test_settings_that_do_not_fit_are_refused(train, settings, message):
    with pytest.raises(UsageError, match=message):
        train(**KLPO, **settings)


@pytest.fixture
def collect(cli, model_folder):
    data = [
        "--data",
        "prompts.jsonl",
        "--reward",
        "regex:a",
        "--max-new-tokens",
        4,
        "--precision",
        "fp32",
    ]
    sizes = ["--steps", 2, "--prompts-per-step", 2, "--group-size", 2]
    return lambda *more: cli(
        "collect", "--model", model_folder, *data, *sizes, "--out", "store", *more
    )


@pytest.fixture
def replay(cli, model_folder):
    usual = {"--model": model_folder, "--rollouts": "store", "--steps": 3, "--precision": "fp32"}

    def run(*more):
        flags = usual | dict(zip(more[::2], more[1::2], strict=True))
        words = (word for pair in flags.items() for word in pair)
        return cli("train", *words, "--out", "run", "--lr", 0.001)

    return run


@pytest.mark.parametrize(
    ("collecting", "training", "kind"),
    [
        (["--algorithm", "klpo", "--lora-rank", 8], ["--lora-rank", 8], "moment"),
        ([], ["--correction", "full"], "hidden"),
        (["--record", "sparse", "--budget", 4], [], "sparse"),
    ],
)
def test_collect_append_verify_and_train(cli, collect, replay, collecting, training, kind):
    assert collect(*collecting)[0] == 0
    Path("store/.shard-000003.safetensors.partial").write_bytes(b"left by a killed writer")
    assert collect(*collecting)[0] == 0
    summary = json.loads(cli("verify", "store")[1])
    assert (summary["shards"], summary["records"]) == (4, {kind: 16})
    store = Store("store")
    assert (
        len({(r.prompt_ids, r.response_ids) for shard in store.shards() for r in store.read(shard)})
        > 12
    )

    assert replay(*training)[0] == 0
    first, _, last = tiny.lines("run/metrics.jsonl")
    assert (
        abs(first["replay/kl"]) < 1e-5
        and last["replay/ess"] < 0.9999
        and first["tokens/sampled"] is None
    )
    assert cli("train", "--config", "run/config.toml", "--out", "again")[0] == 0


def test_a_store_alone_improves_held_out_reward(tmp_path):
    shared = {
        "tokenizer": tiny.tokenizer(),
        "reward": tiny.share_of_a,
        "max_new_tokens": 6,
        "quiet": True,
    }
    store = afterword.collect(
        model=tiny.model(initializer_range=0.02),
        data=tiny.PROMPTS,
        out=tmp_path / "store",
        steps=8,
        **shared,
    )
    run = afterword.train(
        model=tiny.model(initializer_range=0.02),
        rollouts=store,
        out=tmp_path / "run",
        steps=24,
        lr=3e-3,
        klpo_beta=0.02,
        baseline="leave_one_out",
        eval_data=["ba", "dc"],
        eval_samples=64,
        checkpoint_every=0,
        **shared,
    )
    assert run.evaluations[-1]["reward/mean"] > run.evaluations[0]["reward/interval"][1]


def test_any_changed_field_or_byte_is_refused_by_name(collect):
    collect("--record", "sparse", "--budget", 2)
    store = Store("store")
    shard = store.shards()[0]
    whole, lines, tensors = (
        shard.read_bytes(),
        store.outline(shard),
        safetensors.torch.load(shard.read_bytes()),
    )

    def other(value):
        if isinstance(value, dict):
            return value | {"x": 1}
        return (
            [*value, 1]
            if isinstance(value, list)
            else value + ("x" if isinstance(value, str) else 1)
        )

    edits = [{name: other(value)} for name, value in lines[1].items() if name != "record"]
    edits += [{"record": lines[1]["record"] | {k: other(x)}} for k, x in lines[1]["record"].items()]
    for edit in edits:
        changed = json.dumps([lines[0], lines[1] | edit, *lines[2:]])
        safetensors.torch.save_file(tensors, shard, {"json": changed})
        with pytest.raises(UsageError, match="'shard-000001/1' is refused"):
            store.read(shard)
    for place in range(8 + int.from_bytes(whole[:8], "little"), len(whole)):
        shard.unlink()
        shard.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(UsageError, match=r"'shard-000001/\d' is refused"):
            store.read(shard)


def test_replay_refuses_a_store_that_does_not_fit(cli, collect, replay):
    collect("--lora-rank", 2)
    assert "Give --lora-rank" in replay()[2]
    assert "another temperature" in collect("--lora-rank", 2, "--temperature", 0.5)[2]
    assert "Give --steps 16 or fewer" in replay("--lora-rank", 2, "--steps", 99)[2]
    assert "data would be ignored" in replay("--lora-rank", 2, "--data", "prompts.jsonl")[2]
    tiny.model(seed=1).save_pretrained("other")
    tiny.tokenizer().save_pretrained("other")
    assert "another output head" in replay("--lora-rank", 2, "--model", "other")[2]
    tiny.tokenizer(tiny.LETTERS[::-1]).save_pretrained("reordered")
    assert "another tokenizer" in replay("--lora-rank", 2, "--tokenizer", "reordered")[2]
    Path("store/shard-000001.safetensors").unlink()
    assert "shard-000001.safetensors is missing" in cli("verify", "store")[2]
    assert not Path("run").exists()
