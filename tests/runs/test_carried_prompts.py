"""A run's way of making prompts goes with its model, to every command that uses it."""

import json
import shutil
from unittest import mock

import openai
import pytest
import small_runs
import tiny
import transformers

import afterword
from afterword.chat.codec import Codec

WAY = {"chat": True, "system_prompt": "fed", "chat_template_kwargs": {"think": True}, "stop": ["h"]}
RENDERED = "<turn><unk>:fed<eos><turn><unk>:ab<eos><turn>a:<think>\n"
QUICK = {"max_new_tokens": 2, "precision": "fp32", "fast_path": False}


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("carried")
    base = shutil.copytree(model_folder, folder / "base")
    penalties = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    transformers.GenerationConfig(eos_token_id=2, **penalties).save_pretrained(base)
    given = {"model": base, "steps": 1, "lora_rank": 2, "checkpoint_every": 1} | WAY
    return tiny.train(folder / "run", fast_path=False, **given).folder


@pytest.fixture
def asked(monkeypatch):
    """Collects each sample's prompt as the model read it, with its stop strings."""
    found, completion = [], Codec.completion

    def noted(self, prompt_ids, ids, stop=()):
        found.append((self.decode(prompt_ids), list(stop)))
        return completion(self, prompt_ids, ids, stop)

    monkeypatch.setattr(Codec, "completion", noted)
    return found


def test_every_form_of_a_run_is_prompted_as_it_was_trained(run, asked, tmp_path):
    names = [run, *(afterword.export(run, out=tmp_path / str(x), adapter=x) for x in (False, True))]
    for part in ("model", "adapter", "checkpoints/step-000001"):
        names.append(shutil.copytree(run / part, tmp_path / f"alone-{len(names)}"))
    earlier = shutil.ignore_patterns("afterword.json")  # which earlier releases did not write
    names.append(shutil.copytree(run, tmp_path / "earlier", ignore=earlier) / "model")
    for name in names:
        afterword.generate(model=name, prompt="ab", **QUICK)
    assert asked == [(RENDERED, ["h"])] * len(names)


def test_every_command_prompts_a_run_as_it_was_trained(run, asked, train, tmp_path):
    scored = {"model": run, "data": ["ab"], "reward": tiny.noise, **QUICK}
    batch = {"steps": 1, "prompts_per_step": 1, "group_size": 2}
    model = afterword.load(run, fast_path=False)

    def serve():
        with model.serve(max_new_tokens=2) as url:
            messages = [{"role": "user", "content": "ab"}]
            openai.OpenAI(base_url=url, api_key="any").responses.create(model="m", input=messages)

    for command in (
        lambda: afterword.evaluate(**scored),
        lambda: model.generate("ab", max_new_tokens=2),
        serve,
        lambda: afterword.collect(out=tmp_path / "store", quiet=True, **scored, **batch),
        lambda: train(**scored, **batch),
    ):
        asked.clear()
        command()
        assert asked and all(x == (RENDERED, ["h"]) for x in asked)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--no-chat"], ("ab", ["h"])),
        (["--no-system-prompt", "--no-stop"], (RENDERED.replace("<turn><unk>:fed<eos>", ""), [])),
        (["--chat-template-kwargs", "{}"], (RENDERED.removesuffix("<think>\n"), ["h"])),
        (["--system-prompt", "bad", "--stop", "g"], (RENDERED.replace("fed", "bad"), ["g"])),
    ],
)
def test_each_part_can_be_replaced_or_switched_off(cli, run, asked, flags, expected):
    given = ["--model", run, "--prompt", "ab", "--max-new-tokens", 2, "--no-fast-path"]
    assert cli("generate", *given, *flags)[0] == 0
    assert asked == [expected]


def test_a_base_is_compared_on_the_runs_prompts_and_another_run_on_its_own(run, asked, train):
    base, plain = run.parent / "base", train(steps=1, fast_path=False).folder
    asked.clear()
    for model, against in ((run, base), (base, run), (run, plain)):
        afterword.evaluate(model=model, against=against, data=["ab"], reward=tiny.noise, **QUICK)
    assert [prompt for prompt, _ in asked] == [*[RENDERED] * 4, "ab", RENDERED]


@pytest.mark.parametrize(
    ("method", "row"),
    [("sft", {"text": "abc"}), ("dpo", {"chosen": "ab c", "rejected": "ab d"})],
)
def test_what_plain_text_has_no_use_for_is_handed_on(run, asked, tmp_path, method, row):
    given = {"model": run, "data": [row], "eval_data": None, "eval_every": None, "fast_path": False}
    for steps in (1, 2):
        small_runs.train(method, tmp_path, steps=steps, resume=True, **given)
    afterword.generate(model=tmp_path, prompt="ab", **QUICK)
    assert [(prompt.removeprefix("<bos>"), stop) for prompt, stop in asked] == [(RENDERED, ["h"])]


def test_a_store_hands_its_prompts_to_the_run_that_trains_on_it(asked, model_folder, tmp_path):
    common = {"model": model_folder, "steps": 1, "quiet": True, "fast_path": False}
    sampling = {"data": ["ab"], "reward": tiny.noise, "max_new_tokens": 2, "prompts_per_step": 1}
    store = afterword.collect(out=tmp_path / "store", **common, **sampling, **WAY)
    afterword.train(out=tmp_path / "run", rollouts=store, trackers="none", report=False, **common)
    asked.clear()
    afterword.generate(model=tmp_path / "run", prompt="ab", **QUICK)
    assert asked == [(RENDERED, ["h"])]


def test_a_system_prompt_for_stored_chats_reaches_plain_prompts(asked, train):
    chats = [{"prompt": [{"role": "user", "content": "a"}]}]
    run = train(data=chats, system_prompt="fed", steps=1, fast_path=False).folder
    afterword.generate(model=run, prompt="ab", **QUICK)
    (run / "model/afterword.json").unlink(missing_ok=True)
    afterword.generate(model=run, prompt="ab", **QUICK)
    assert asked[-2:] == [(RENDERED.removesuffix("<think>\n"), [])] * 2


@pytest.mark.parametrize("adapter", [False, True])
def test_the_cards_example_prompts_and_samples_as_the_run_did(run, tmp_path, adapter):
    out = afterword.export(run, out=tmp_path / "out", adapter=adapter)
    assert json.loads((out / "generation_config.json").read_text())["repetition_penalty"] == 1.3
    code, seen = (out / "README.md").read_text().partition("```python")[2].strip("`\n"), []

    def sample(self, input_ids, logits_processor, stopping_criteria, *_, **__):
        seen.append((tiny.tokenizer().decode(input_ids[0]), list(logits_processor)))
        assert any(getattr(x, "stop_strings", None) == ("h",) for x in stopping_criteria)
        return input_ids

    with mock.patch.object(transformers.GenerationMixin, "_sample", sample):
        exec(code.replace("'...'", "'ab'"), {"FOLDER": str(out)})
    assert seen == [(RENDERED, [])]
