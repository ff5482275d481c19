"""Pictures in whole runs: each method, episodes, the endpoint, rewards, logs and exports."""

import base64
import json
import shutil

import anthropic
import openai
import pytest
import small_runs
import tiny
import tiny_vision as vision
import torch
import transformers
from PIL import Image
from tiny_vision import asked, file_of, picture

import afterword
from afterword.chat.pictures.picture import has_pictures
from afterword.chat.tool_calls import Parsed, ReplyParser
from afterword.doctor.history import read_history
from afterword.errors import UsageError
from afterword.training.plan.estimate import Estimate
from afterword.view import answers
from afterword.view.run import ViewedRun

ROWS = [{"prompt": asked("ab"), "images": [picture(n)] * (n % 3)} for n in range(6)]
REPLY = [{"role": "assistant", "content": "cd"}]
DEMONSTRATIONS = [row | {"completion": REPLY} for row in ROWS]
PAIRS = [row | {"chosen": REPLY, "rejected": [REPLY[0] | {"content": "e"}]} for row in ROWS]
OFFLINE = dict.fromkeys(("reward", "group_size", "max_new_tokens"))
METHODS = {
    "dapo_ul": {"data": ROWS},
    "ppo": {"data": ROWS, "kl_coef": 0.1},
    "klpo": {"data": ROWS, "updates_per_batch": 2},
    "sft": {"data": DEMONSTRATIONS} | OFFLINE,
    "dpo": {"data": PAIRS} | OFFLINE,
}


def metrics(run):
    return tiny.lines(run.folder / "metrics.jsonl")


def assert_trained_as_sampled(run):
    assert all(has_pictures(x.response_ids + x.prompt_ids) for x in run.watch.batches[0])
    assert all(line["mismatch/max"] < 1e-4 and line["grad_norm"] > 0 for line in metrics(run))


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("algorithm", METHODS)
def test_each_method_trains_and_resumes_exactly(vision_model, tmp_path, algorithm, rank):
    own = METHODS[algorithm] | {"model": vision_model(), "algorithm": algorithm, "lora_rank": rank}
    whole = tiny.train(tmp_path / "whole", **own)
    assert any(has_pictures(x.prompt_ids) for x in whole.watch.batches[0])
    assert all(x["grad_norm"] > 0 and (x["mismatch/max"] or 0) < 1e-4 for x in metrics(whole))
    tiny.train(tmp_path / "parts", **own, steps=1, checkpoint_every=1)
    tiny.train(tmp_path / "parts", **own, resume=True)
    small_runs.assert_same_run(tmp_path / "parts", whole.folder)


def test_supervised_loss_is_that_of_transformers(train, vision_model):
    run = train(model=vision_model(), algorithm="sft", data=DEMONSTRATIONS[1:2], steps=1, **OFFLINE)
    reply = run.watch.batches[0][0].response_ids
    parts = vision.model("idefics3"), vision.processor("idefics3")
    _, own = vision.own_logprobs(*parts, asked("ab", picture(1)), reply)
    assert run.metrics["loss"] == pytest.approx(-own.mean().item(), abs=1e-5)


def test_a_resume_refuses_a_picture_that_has_changed(vision_model, tmp_path):
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": asked("a"), "image": "a.png"}))
    own = {"model": vision_model(), "data": tmp_path / "rows.jsonl", "checkpoint_every": 1}
    tiny.train(tmp_path / "run", **own, steps=1)
    picture(0).save(tmp_path / "a.png", compress_level=0)  # the same pixels
    tiny.train(tmp_path / "run", **own, steps=2, resume=True)
    picture(1).save(tmp_path / "a.png")
    with pytest.raises(UsageError, match="rows of data have changed"):
        tiny.train(tmp_path / "run", **own, steps=3, resume=True)


def test_a_store_holds_its_pictures(train, vision_model, tmp_path):
    own = {"model": vision_model(), "precision": "fp32", "quiet": True}
    sizes = {"steps": 1, "prompts_per_step": 6, "group_size": 2, "max_new_tokens": 3}
    afterword.collect(**own, **sizes, data=ROWS, reward=tiny.noise, out=tmp_path / "store")
    unset = dict.fromkeys(("data", "reward", "max_new_tokens"))
    run = train(**own, **unset, rollouts=tmp_path / "store", steps=1)
    assert any(has_pictures(x.prompt_ids) for x in run.watch.batches[0])
    assert run.metrics["replay/kl"] < 1e-6


class Shows:
    def reset(self, images):
        assert all(isinstance(image, Image.Image) for image in images)

    def step(self, action):
        return picture(len(action)), tiny.noise([action])[0], False


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_an_environment_answers_with_a_picture(train, vision_model, kind):
    run = train(model=vision_model(kind), data=ROWS[:1], env=Shows, reward=None, max_turns=3)
    assert_trained_as_sampled(run)
    text = (run.folder / "samples.jsonl").read_text()
    assert "[picture]" in text and "\\ufffc" not in text


def test_a_family_on_the_plain_path_says_how_to_get_an_episodes_pictures(train, vision_model):
    own = {"model": vision_model("gemma3"), "data": ROWS[:1], "env": Shows, "reward": None}
    with pytest.raises((afterword.RunError, UsageError), match="Give --no-fast-path"):
        train(**own, max_turns=2)
    assert_trained_as_sampled(train(**own, max_turns=2, fast_path=False, steps=1))


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def looks(base_url, api_key, prompt):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    first = client.chat.completions.create(model="any", messages=prompt).choices[0].message
    more = {"role": "user", "content": [url_part(data_url(picture(9)))]}
    chat = [*prompt, {"role": "assistant", "content": first.content}, more]
    second = client.chat.completions.create(model="any", messages=chat).choices[0].message
    return tiny.noise([first.content + second.content])[0]


def test_an_agent_sends_its_rows_picture_and_another(train, vision_model):
    sizes = {"prompts_per_step": 1, "steps": 1}
    run = train(model=vision_model(), data=ROWS[1:2], agent=looks, reward=None, **sizes)
    assert_trained_as_sampled(run)
    assert len(list((run.folder / "pictures").iterdir())) == 2
    assert not any(x.earlier for x in run.watch.batches[0])


def test_a_tools_result_may_be_a_picture(vision_model, monkeypatch, train):
    def look() -> Image.Image:
        """Look."""
        return picture(0)

    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    monkeypatch.setattr(ReplyParser, "parse", lambda *_, **__: Parsed(calling, ""))
    monkeypatch.setattr("afterword.chat.codec.Codec.context_limit", lambda *_: 4096)
    monkeypatch.setattr("afterword.sampling.interface.SampleRequest.check_fits", lambda *_: None)
    counts = iter(range(99))
    reward = lambda completions: [next(counts) for _ in completions]  # noqa: E731
    run = train(
        model=vision_model(), data=ROWS[:1], tools=[look], max_turns=2, steps=1, reward=reward
    )
    assert_trained_as_sampled(run)


def test_the_server_sees_a_picture_and_opens_nothing(vision_model, tmp_path):
    picture(0).save(tmp_path / "a.png")
    model = afterword.load(vision_model(), precision="fp32")
    greedy = {"temperature": 0, "max_new_tokens": 6}
    expected = [model.generate(asked("a", picture(n)), **greedy)[0]["completion"] for n in range(4)]
    assert len(set(expected)) > 1
    with model.serve(**greedy) as url:
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

        def ask(part):
            messages = [{"role": "user", "content": [part, {"type": "text", "text": "a"}]}]
            return client.chat.completions.create(model="any", messages=messages).choices[0].message

        replies = [ask(url_part(data_url(picture(n)))).content for n in range(4)]
        assert replies == [x.strip() for x in expected]
        content = [{"type": "input_image", "image_url": data_url(picture(1))}]
        content += [{"type": "input_text", "text": "a"}]
        response = client.responses.create(
            model="any", input=[{"role": "user", "content": content}]
        )
        source = {"type": "base64", "media_type": "image/png"}
        source["data"] = data_url(picture(1)).partition(",")[2]
        content = [{"type": "image", "source": source}, {"type": "text", "text": "a"}]
        message = anthropic.Anthropic(
            base_url=url.removesuffix("/v1"), api_key="none"
        ).messages.create(
            model="any", max_tokens=6, messages=[{"role": "user", "content": content}]
        )
        assert response.output_text == message.content[0].text == replies[1]
        path = str(tmp_path / "a.png")
        named = [url_part(x) for x in (path, f"file://{path}", f"{url}/models")]
        for part in [
            *named,
            {"type": "image", "path": path},
            {"type": "image", "image": {"path": path}},
        ]:
            with pytest.raises(openai.BadRequestError, match="never opened"):
                ask(part)


def test_rewards_get_the_pictures(train, vision_model):
    def reward(prompts, completions, images):
        for prompt, own in zip(prompts, images, strict=True):
            assert (
                own[0].tobytes()
                == prompt[0]["content"][0]["image"].tobytes()
                == picture(1).tobytes()
            )
        return tiny.noise(completions)

    assert train(model=vision_model(), data=ROWS[1:2], reward=reward).step == 2


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"model": None}, "has no vision tower"),
        (
            {"algorithm": "ilql", "data": [x | {"reward": 1} for x in DEMONSTRATIONS]} | OFFLINE,
            "only text",
        ),
        ({"algorithm": "reward_model", "data": PAIRS, "model": None} | OFFLINE, "only text"),
        ({"teacher": "MODEL"}, "a teacher is given only ids"),
        ({"server": "http://127.0.0.1:1"}, "a server is given only ids"),
        ({"long_prompts": "cut", "max_prompt_tokens": 12}, "would lose a picture"),
        (
            {"algorithm": "sft", "data": DEMONSTRATIONS, "max_length": 12} | OFFLINE,
            "would lose a picture",
        ),
        (
            {"algorithm": "dpo", "data": PAIRS, "max_length": 12, "truncate": "left"} | OFFLINE,
            "would lose a picture",
        ),
        ({"processor_kwargs": {"do_splitting": False}}, "no option 'do_splitting'"),
    ],
)
def test_what_cannot_see_a_picture_refuses_it(train, vision_model, model_folder, own, message):
    own = {"model": vision_model(), "data": ROWS} | own
    own |= {"teacher": vision_model()} if "teacher" in own else {}
    with pytest.raises(UsageError, match=f"Row [23] of data.*{message}"):
        train(**own | {"model": own["model"] or model_folder})


def test_a_judge_and_a_remote_model_refuse_pictures(train, vision_model, tmp_path):
    (tmp_path / "rubric.txt").write_text("Score it.")
    judge = {"reward": f"judge:{tmp_path / 'rubric.txt'}", "judge_model": "any"}
    judge["judge_url"] = "http://127.0.0.1:1/v1"
    with pytest.raises(UsageError, match="would score without them"):
        train(model=vision_model(), data=ROWS, **judge)
    with pytest.raises(UsageError, match="whether a server sees them"):
        afterword.evaluate(model="any", url=judge["judge_url"], data=ROWS, reward=tiny.noise)


@pytest.mark.parametrize("name", ["train_tower", "processor_kwargs"])
def test_settings_of_pictures_are_refused_without_any(train, vision_model, name):
    with pytest.raises(UsageError, match=f"{name} would be ignored"):
        train(model=vision_model(), **{name: {"do_resize": True} if "kwargs" in name else True})


@pytest.mark.parametrize("rank", [0, 2])
def test_the_export_is_the_whole_model_with_its_processor(train, vision_model, tmp_path, rank):
    options = {"processor_kwargs": {"do_image_splitting": False}, "train_tower": True}
    run = train(model=vision_model(), data=ROWS, lora_rank=rank, checkpoint_every=2, **options)
    afterword.export(model=run.folder, out=tmp_path / "export")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    assert processor.image_processor.do_image_splitting is False
    chat = asked("a", picture(0))
    for name in (run.folder, run.folder / "checkpoints" / "step-000002"):
        engine = afterword.Engine(str(name), precision="fp32")
        (sample,) = engine.sample([chat], max_new_tokens=1)
        ids, own = vision.own_logprobs(model, processor, chat, sample.response_ids)
        assert len(ids) == len(sample.prompt_ids)
        torch.testing.assert_close(torch.tensor(sample.sampler_logprobs), own, atol=2e-5, rtol=0)
    assert afterword.evaluate(model=run.folder, data=ROWS, reward=tiny.noise, max_new_tokens=3)


def test_a_live_model_takes_its_processor_as_the_tokenizer(train):
    own = {"model": vision.model("llava"), "tokenizer": vision.processor("llava")}
    assert_trained_as_sampled(train(**own, data=ROWS[1:2]))


def test_the_plan_counts_pictures(vision_model, tmp_path):
    def planned(data, **own):
        common = {"model": vision_model(), "reward": tiny.noise, "max_new_tokens": 4, "quiet": True}
        seen = []
        with pytest.MonkeyPatch.context() as patch:
            memory = Estimate.memory
            patch.setattr(Estimate, "memory", lambda x, y: seen.append(x.pictures) or memory(x, y))
            afterword.train(**common, data=data, out=tmp_path, dry_run=True, **own)
        return seen[-1]

    assert not any(planned(ROWS[:1]))
    frozen, trained = planned(ROWS), planned(ROWS, train_tower=True)
    assert frozen.kept and frozen.reading and not frozen.training and trained.training


def test_the_view_shows_pictures_and_the_log_trains_again(train, vision_model, tmp_path):
    run = train(model=vision_model(), data=ROWS[1:2], report=True)
    viewed = ViewedRun("run", run.folder, read_history(run.folder))
    group = answers.group(viewed, False, 1, 0)
    (name,) = group["samples"][0]["opening"][0]["pictures"]
    assert group["pictures"][name] in (run.folder / "report.html").read_text()
    again = train(
        model=vision_model(), algorithm="sft", data=run.folder / "samples.jsonl", **OFFLINE
    )
    assert again.watch.batches[0][0].prompt_ids == run.watch.batches[0][0].prompt_ids

    shutil.move(run.folder / name, tmp_path / "private.png")
    (run.folder / name).symlink_to(tmp_path / "private.png")
    assert answers.group(viewed, False, 1, 0)["pictures"] == {}
