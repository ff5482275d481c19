"""`afterword export`, and the recipe that ends with it."""

import json
import runpy
from pathlib import Path

import peft
import pytest
import small_runs
import tiny
import torch
import transformers
import yaml
from markdown_it import MarkdownIt

import afterword
from afterword import UsageError

IDS = torch.tensor([[7, 8, 9, 10]])
MARKUP = "`\n\n# x | <img src=x onerror=y> [a](b) ``` </details>\x1b[2J"


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    """A LoRA run on chats whose best step is the second of three."""

    def peaked(completions, trainer_state):
        return [x + 5 * (trainer_state.global_step == 2) for x in tiny.noise(completions)]

    settings = {"lora_rank": 2, "lr": 0.02, "steps": 3, "chat": True, "system_prompt": MARKUP}
    settings |= {"eval_data": ["ba", "dc"], "eval_every": 1, "keep_best": True, "reward": peaked}
    result = tiny.train(tmp_path_factory.mktemp("run"), model=model_folder, **settings)
    assert result.best.resolve().name == "step-000002"
    return result


def logits(folder, auto_class=transformers.AutoModelForCausalLM):
    return auto_class.from_pretrained(folder)(IDS).logits


def test_a_model_and_an_adapter_load_without_afterword(cli, run, model_folder):
    assert cli("export", run.folder, "--out", "merged")[0] == 0
    status, _, err = cli("export", "--model", run.folder, "--out", "adapter", "--adapter")
    assert status == 0 and "others do not have" in err
    trained = run.model(IDS).logits
    assert not torch.allclose(trained, logits(model_folder), atol=0.01)
    for ours in (logits("merged"), logits("adapter", peft.AutoPeftModelForCausalLM)):
        torch.testing.assert_close(ours, trained, atol=1e-4, rtol=0)
    for folder in ("merged", "adapter"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == 2
        card = Path(folder, "README.md").read_text()
        assert "3 steps of `dapo_ul`" in card and "optimistic" not in card
        exec(card.partition("```python")[2].strip("`\n"), {"FOLDER": folder})


def test_the_card_gives_the_scores_of_the_exported_step_and_keeps_text_as_text(run, tmp_path):
    scores = {"reward/mean": 0.75, f"rewards/{MARKUP[:1]}<b>": MARKUP, "against/reward/mean": 0.5}
    scores |= {"difference": 0.25, "difference/interval": [0.125, 0.375]}
    (file := tmp_path / "<i>.json").write_text(json.dumps(scores))
    out = afterword.export(run.best, out=tmp_path / "[a](b)", scores=file)
    _, about, card = (out / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(about)["library_name"] == "transformers"
    means = [f"{line['reward/mean']:.3f} (95%" in card for line in run.evaluations]
    assert means == [True, False, True, False]
    assert "2 steps of" in card and "optimistic" in card and "0.250 (95%: 0.125 to 0.375)" in card
    assert str(tmp_path.parent) not in card and "\x1b" not in card
    page = MarkdownIt("commonmark").enable("table").render(card)
    assert "onerror" in page and page.count("<h1>") == page.count("</details>") == 1
    assert not any(tag in page for tag in ("<img", "<a ", "<b>", "<i>"))


def test_the_card_follows_earlier_runs_and_q_heads_come_along(run, tmp_path):
    later = small_runs.train("ilql", tmp_path / "run", model=run.best, steps=1)
    out = afterword.export(later.folder, out=tmp_path / "out")
    card = (out / "README.md").read_text()
    assert card.index("2 steps of `dapo_ul`") < card.index("1 step of `ilql`")
    assert "no recorded score" in card
    sampling = {"prompt": tiny.PROMPTS, "max_new_tokens": 4, "guidance": 8}
    assert afterword.generate(model=out, **sampling) == afterword.generate(
        model=later.folder, **sampling
    )


def test_a_refused_export_changes_nothing(cli, run, model_folder):
    for flags, message in [
        ([run.folder, "--out", "."], "not an empty folder"),
        ([run.folder, "--out", "prompts.jsonl"], "Choose a new --out"),
        ([run.folder, "--out", "x", "--scores", "prompts.jsonl"], "an evaluation's scores"),
        ([run.folder, "--out", "x", "--adapter", "--save-precision", "bf16"], "would be ignored"),
        ([model_folder, "--out", "x", "--adapter"], "has no adapter"),
        (["--out", "x"], "model is missing"),
    ]:
        status, _, err = cli("export", *flags)
        assert status == 2 and message in err
        assert [path.name for path in Path().iterdir()] == ["prompts.jsonl"]
    with pytest.raises(UsageError, match=r"run\.folder"):
        afterword.export(run.model, out="x")


def test_the_recipe_goes_from_reviews_to_an_export(model_folder, tmp_path, capsys):
    reviews = [(r, f"{n % 3} {text} {n} c") for n in range(20) for r, text in enumerate("bea", -1)]
    lines = [f"{n}\t{2 * rating}\t{text}\r\n" for n, (rating, text) in enumerate(reviews)]
    (tmp_path / "ratings.txt").write_text("".join(lines))
    rater = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder)
    for part in (rater, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "rater")
    recipe = runpy.run_path(str(Path(__file__).parents[2] / "examples/reviews/recipe.py"))
    flags = ["--out", out := tmp_path / "out", "--model", model_folder, "--steps", 2]
    flags += ["--classifier", tmp_path / "rater", "--held-out", 3]
    recipe["main"](list(map(str, [tmp_path / "ratings.txt", *flags])))

    assert all(" a " in x["chosen"] for x in tiny.lines(out / "data/pairs.jsonl"))
    splits = [tiny.lines(out / f"data/{x}.jsonl") for x in ("prompts", "validation", "test")]
    assert len({row["prompt"] for rows in splits for row in rows}) == sum(map(len, splits)) == 20
    scores = json.loads((out / "test_scores.json").read_text())
    assert f"is {scores['difference']:.3f} (95%" in (out / "export/README.md").read_text()
    assert "On 6 new prompts" in capsys.readouterr().out
    torch.testing.assert_close(logits(out / "export"), logits(out / "rl/model"))
    assert not torch.equal(logits(out / "export"), logits(model_folder))

    card = (afterword.export(out / "reward-model", out=out / "rm") / "README.md").read_text()
    exec(card.partition("```python")[2].strip("`\n"), {"FOLDER": str(out / "rm")})
    assert "A reward model" in card and "`accuracy`" in card
