"""Models that are named as on the Hub. Here the Hub is an offline cache."""

import json
import shutil

import huggingface_hub
import pytest
import small_runs
import tiny
import torch
import yaml
from as_trained import logprobs, opened_by, trained

import afterword

FIRST, SECOND = "1" * 40, "2" * 40
QUICK = {"precision": "fp32", "device": "cpu", "fast_path": False}


@pytest.fixture
def push(tmp_path, monkeypatch):
    """Put a folder into the cache, as the newest commit of a repository."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def push(folder, name, commit=FIRST):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return name

    return push


def assert_opens_as(name, expected):
    found = logprobs(opened_by(afterword.load, name, **QUICK).model)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])


def example(folder):
    return (folder / "README.md").read_text().partition("```python")[2].strip("`\n")


def test_a_run_keeps_to_the_commit_of_its_base(push, model_folder, tmp_path):
    run, given = tmp_path / "run", {"model": push(model_folder, "some/base"), "lora_rank": 2}
    expected = trained("sft", run, 1, **given)
    unbroken = trained("sft", tmp_path / "unbroken", 2, **given)
    for part in (tiny.model(seed=1, tie_word_embeddings=True), tiny.tokenizer("zyx")):
        part.save_pretrained(tmp_path / "changed")
    push(tmp_path / "changed", "some/base", SECOND)

    out = afterword.export(run, out=tmp_path / "out", adapter=True)
    assert json.loads((out / "adapter_config.json").read_text())["revision"] == FIRST
    assert (
        FIRST in (out / "README.md").read_text() and front_matter(out)["base_model"] == "some/base"
    )
    for name in (run / "adapter", run / "checkpoints/step-000001", push(out, "some/adapter")):
        assert_opens_as(name, expected)
    torch.testing.assert_close(trained("sft", run, 2, resume=True, **given), unbroken)


def test_the_revision_in_an_adapters_config_is_obeyed(push, model_folder, tmp_path):
    expected = trained("sft", tmp_path / "run", 1, model=model_folder, lora_rank=2)
    tiny.model(seed=1, tie_word_embeddings=True).save_pretrained(tmp_path / "changed")
    push(model_folder, "some/base")
    push(tmp_path / "changed", "some/base", SECOND)
    adapter, saved = tmp_path / "adapter", tmp_path / "run/adapter"
    shutil.copytree(saved, adapter, ignore=shutil.ignore_patterns("afterword.json"))
    config = json.loads((saved / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": "some/base", "revision": FIRST}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    assert_opens_as(adapter, expected)


def test_an_adapter_on_a_local_warm_start_does_not_claim_the_hub_model(
    push, model_folder, tmp_path
):
    trained("sft", tmp_path / "warm", 1, model=push(model_folder, "some/base"))
    trained("sft", tmp_path / "run", 1, model=tmp_path / "warm", lora_rank=2)
    adapter = afterword.export(tmp_path / "run", out=tmp_path / "adapter", adapter=True)
    merged = afterword.export(tmp_path / "run", out=tmp_path / "merged")
    assert "base_model" not in front_matter(adapter)
    assert front_matter(merged)["base_model"] == "some/base"


def test_q_heads_guide_an_export_by_its_hub_name_and_in_its_card(push, tmp_path):
    run = small_runs.train("ilql", tmp_path / "run", steps=2, fast_path=False).folder
    out = afterword.export(run, out=tmp_path / "out")
    asked = {"prompt": tiny.PROMPTS, "max_new_tokens": 4, **QUICK}
    guided = afterword.generate(model=out, **asked)
    assert afterword.generate(model=push(out, "some/ilql"), **asked) == guided
    assert afterword.generate(model=run / "model", **asked) != guided
    assert "afterword.load(FOLDER)" in example(out)
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1


def test_a_memory_answers_by_its_hub_name_and_in_its_card(push, tmp_path):
    given = {"steps": 1, "eval_data": tiny.EPISODES[:1], "max_new_tokens": 2, "fast_path": False}
    run = small_runs.train("memory", tmp_path / "run", **given).folder
    out = afterword.export(run, out=tmp_path / "out")
    names = {"FOLDER": push(out, "some/memory")}
    exec(example(out).replace("(FOLDER)", "(FOLDER, max_new_tokens=4)"), names)
    model = afterword.MemoryModel(run, max_new_tokens=4)
    torch.testing.assert_close(names["state"], model.reply("...", model.reset())[1])


@pytest.mark.parametrize("held", ["fp32", "bf16"])
def test_an_adapter_after_an_adapted_warm_start_lies_on_the_hub_model(
    held, push, model_folder, tmp_path
):
    given = {"lora_rank": 2, "frozen_precision": held}
    trained("sft", tmp_path / "warm", 1, model=push(model_folder, "some/base"), **given)
    expected = trained("sft", tmp_path / "run", 1, model=tmp_path / "warm", **given)
    out = afterword.export(tmp_path / "run", out=tmp_path / "out", adapter=True)
    for run in ("warm", "run"):
        shutil.rmtree(tmp_path / run)
    assert front_matter(out)["base_model"] == "some/base"
    assert json.loads((out / "adapter_config.json").read_text())["revision"] == FIRST
    assert_opens_as(push(out, "some/adapter"), expected)
