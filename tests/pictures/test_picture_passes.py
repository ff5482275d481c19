"""Pictures through the sampler and the trainer, against transformers' own forward pass."""

import functools
import pickle
from dataclasses import replace

import pytest
import tiny
import tiny_vision as vision
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_vision import asked, picture

import afterword
from afterword.chat.pictures.picture import PictureToken
from afterword.methods.klpo.store import Store
from afterword.model.forward.fast import FastPath
from afterword.trajectory import SamplerRecord

CHATS = [
    asked("ab", picture(0)),
    asked("ab", picture(1)),
    asked("ab"),
    asked("c", picture(2, 16, 32), picture(0)),
]


def engine_of(folder, **options):
    return afterword.Engine(folder, precision="fp32", device="cpu", **options)


def without_placeholders(samples, engine):
    """transformers itself cannot read a reply that holds the placeholder."""
    slot = engine.policy.codec.pictures.slot_id
    return [
        replace(x, response_ids=tuple(8 if token == slot else token for token in x.response_ids))
        for x in samples
    ]


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize("kind", vision.FAMILIES)
def test_logprobs_and_gradients_are_those_of_transformers(vision_model, kind, trains_tower, caplog):
    # So few tokens in a pass that prompts are read in pieces, which end inside pictures.
    limit = None if trains_tower else 7
    engine = engine_of(vision_model(kind), train_tower=trains_tower, max_batch_tokens=limit)
    samples = engine.sample(CHATS, group_size=2, max_new_tokens=4)
    assert isinstance(engine.policy.path, FastPath) == (kind != "gemma3")
    assert ("takes a slower path" in caplog.text) == (kind == "gemma3")
    for sample, logprobs in zip(samples, engine.logprobs(samples), strict=True):
        assert (logprobs - torch.tensor(sample.sampler_logprobs)).abs().max() < 1e-4

    samples = without_placeholders(samples, engine)
    engine.forward_backward(samples, lambda x, logprobs: (1 + x.group) * logprobs.sum())
    model = vision.model(kind)
    processor = transformers.AutoProcessor.from_pretrained(vision_model(kind))
    slot = engine.policy.codec.pictures.slot_id
    for sample, ours in zip(samples, engine.logprobs(samples), strict=True):
        ids, own = vision.own_logprobs(model, processor, CHATS[sample.group], sample.response_ids)
        assert [slot if type(x) is PictureToken else x for x in sample.prompt_ids] == ids
        torch.testing.assert_close(ours, own.detach(), atol=2e-5, rtol=0)
        ((1 + sample.group) * own.sum()).backward()
    ours, theirs = gradients(engine.model), gradients(model)
    in_tower = {
        name for name in theirs if "language_model" not in name and "text_model" not in name
    }
    in_tower -= {"lm_head.weight"}
    assert in_tower and ours.keys() == (theirs.keys() if trains_tower else theirs.keys() - in_tower)
    flat = [torch.cat([side[name].flatten() for name in ours]) for side in (ours, theirs)]
    assert tiny.relative_gap(*flat) < 1e-4


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
@pytest.mark.parametrize("options", [{}, {"fast_path": False}])
def test_a_sampled_placeholder_is_an_ordinary_token(vision_model, kind, options):
    engine = engine_of(vision_model(kind), **options)
    pictured, text = engine.sample([CHATS[0], CHATS[2]], max_new_tokens=1)
    reply = (engine.policy.codec.pictures.slot_id, 8, 9)
    pictured, text = (replace(x, response_ids=reply) for x in (pictured, text))
    together = engine.logprobs([pictured, text])
    ids = torch.tensor([text.prompt_ids + reply])
    own = vision.model(kind)(input_ids=ids).logits[0, -4:-1].log_softmax(-1)[range(3), reply]
    torch.testing.assert_close(together[1], own.detach(), atol=2e-5, rtol=0)
    (later,) = engine.sample([pictured.prompt_ids + reply], max_new_tokens=3)
    gap = engine.logprobs([later])[0] - torch.tensor(later.sampler_logprobs)
    assert gap.abs().max() < 1e-4


def test_a_placeholder_in_a_users_text_is_no_slot(vision_model):
    engine = engine_of(vision_model("llava"))
    (sample,) = engine.sample([asked("a<image>b", picture(0))], max_new_tokens=2)
    assert sum(type(x) is PictureToken for x in sample.prompt_ids) == 16
    assert sample.prompt_ids.count(engine.policy.codec.pictures.slot_id) == 1


@functools.cache
def shared_engine(folder):
    return engine_of(folder, max_batch_tokens=40)


@settings(max_examples=12)
@given(
    kind=st.sampled_from(["llava", "qwen2_5_vl"]),
    rows=st.lists(st.lists(st.integers(0, 2), max_size=2), min_size=2, max_size=5),
)
def test_no_row_sees_anothers_picture(vision_model, tmp_path_factory, kind, rows):
    engine = shared_engine(vision_model(kind))
    chats = [asked("ab", *map(picture, seeds)) for seeds in rows]
    samples = engine.sample(chats, group_size=2, max_new_tokens=3)
    for sample in samples:
        sample.reward = 0.0
        uniform = torch.ones(len(sample.response_ids), 1)
        sample.record = SamplerRecord(
            kind="moment", tensors={"mu": uniform}, vocabulary=99, head="a"
        )
    store = Store.open_or_create(tmp_path_factory.mktemp("store"), {})
    store.append(pickle.loads(pickle.dumps(samples)), 1)
    stored = store.read(store.shards()[0])

    model, processor = vision.model(kind), vision.processor(kind)
    slot = model.config.image_token_id
    for sample, trained in zip(samples, engine.logprobs(stored), strict=True):
        torch.testing.assert_close(
            trained, torch.tensor(sample.sampler_logprobs), atol=2e-5, rtol=0
        )
        if slot not in sample.response_ids:
            _, own = vision.own_logprobs(model, processor, chats[sample.group], sample.response_ids)
            torch.testing.assert_close(trained, own.detach(), atol=2e-5, rtol=0)


def test_a_frozen_tower_reads_each_picture_once(vision_model):
    engine = engine_of(vision_model(), reference=True)
    for _ in range(2):
        samples = engine.sample(CHATS, group_size=4, max_new_tokens=3)
        engine.logprobs(samples, reference=True)
        engine.forward_backward(samples, lambda _, logprobs: logprobs.sum())
        engine.optim_step(lr=1e-3)
    assert engine.policy.path.tower.pictures_read == 3
    assert engine._reference.path.tower.pictures_read == 0


def test_features_past_the_budget_are_computed_again(vision_model, monkeypatch):
    expected = engine_of(vision_model()).sample(CHATS, max_new_tokens=3)
    monkeypatch.setattr("afterword.model.vision.tower.CACHE_SHARE", 0)
    engine = engine_of(vision_model())
    samples = engine.sample(CHATS, max_new_tokens=3)
    engine.logprobs(samples)
    assert [x.sampler_logprobs for x in samples] == [x.sampler_logprobs for x in expected]
    assert len(engine.policy.path.tower._cache) == 1 and engine.policy.path.tower.pictures_read > 3


@pytest.mark.parametrize("rank", [0, 2])
def test_a_trained_tower_is_read_again_after_an_update(vision_model, rank):
    engine = engine_of(vision_model(), train_tower=True, lora_rank=rank, reference=True)
    first = engine.sample(CHATS, max_new_tokens=3)
    before = engine.logprobs(first)
    engine.forward_backward(first, lambda _, logprobs: logprobs.sum())
    assert any(x.any() for name, x in gradients(engine.model).items() if "vision_model" in name)
    engine.optim_step(lr=1e-2)
    samples = engine.sample(CHATS, max_new_tokens=3)
    trained = []
    engine.forward_backward(samples, lambda x, logprobs: trained.append(logprobs) or logprobs.sum())
    sampled = torch.tensor([value for x in samples for value in x.sampler_logprobs])
    assert (torch.cat(trained) - sampled).abs().max() < 1e-4
    torch.testing.assert_close(engine.logprobs(first, reference=True), before)


def test_an_observation_may_be_a_picture(vision_model):
    engine = engine_of(vision_model("qwen2_5_vl"))
    (first,) = engine.sample([asked("a")], max_new_tokens=2)
    seen = engine.observe(first, asked("b", picture(0)))
    (whole,) = engine.sample([seen], max_new_tokens=3)
    assert any(type(x) is PictureToken for x in whole.response_ids)
    assert (engine.logprobs([whole])[0] - torch.tensor(whole.sampler_logprobs)).abs().max() < 1e-4
