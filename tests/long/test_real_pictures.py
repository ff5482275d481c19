"""SmolVLM-256M-Instruct, against transformers' own forward pass."""

import random

import tiny
import tiny_vision as vision
import torch
import transformers

import afterword
from afterword.demos import circles, images
from afterword.model.forward.fast import FastPath


def test_logprobs_and_gradients_are_those_of_transformers():
    name, options = images.SETTINGS["model"], images.SETTINGS["processor_kwargs"]
    engine = afterword.Engine(name, processor_kwargs=options, precision="fp32", device="cpu")
    chats = [vision.asked(x["prompt"], x["image"]) for x in circles.rows(random.Random(0), 2)]
    samples = engine.sample(chats, max_new_tokens=4)
    assert isinstance(engine.policy.path, FastPath)
    engine.forward_backward(samples, lambda _, logprobs: logprobs.sum())
    ours = tiny.flat_gradient(engine.model)

    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(name, **options)
    for chat, sample, trained in zip(chats, samples, engine.logprobs(samples), strict=True):
        ids, own = vision.own_logprobs(model, processor, chat, sample.response_ids)
        assert len(ids) == len(sample.prompt_ids)
        for logprobs in (trained, torch.tensor(sample.sampler_logprobs)):
            torch.testing.assert_close(logprobs, own.detach(), atol=1e-4, rtol=0)
        own.sum().backward()
    assert tiny.relative_gap(ours, tiny.flat_gradient(model)) < 1e-3
