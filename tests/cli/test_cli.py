import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tiny

from afterword.demos import reviews

SHORT = ["--max-new-tokens", 6]


@pytest.fixture
def training(model_folder):
    data = ["--data", "prompts.jsonl", "--reward", "regex:a", "--steps", 2]
    return ["train", "--model", model_folder, *data, *SHORT, "--checkpoint-every", 0]


def test_train_then_eval_and_generate(cli, training):
    status, out, err = cli(*training, "--out", "run", "--algorithm", "grpo", "--lora-rank", 2)
    assert (status, out) == (0, "") and "step 2/2  reward" in err and "KL" in err

    arguments = ["--model", "run", "--data", "prompts.jsonl", "--samples", 3, *SHORT]
    status, out, _ = cli("eval", *arguments, "--reward", "regex:[a-d]", "--top-p", 0.9)
    result = json.loads(out)
    low, high = result["reward/interval"]
    assert status == 0 and low < result["reward/mean"] < high

    lines = [
        json.loads(line) for line in cli("generate", *arguments, "--top-p", 0.9)[1].splitlines()
    ]
    assert [line["prompt"] for line in lines[::3]] == tiny.PROMPTS
    hits = [bool(set("abcd") & set(line["completion"])) for line in lines]
    assert result["reward/mean"] == pytest.approx(sum(hits) / 18)


@pytest.mark.parametrize("algorithm", ["dapo", "ppo", "cispo", "dr_grpo", "rloo"])
def test_a_run_repeats_from_its_config_and_flags_win(cli, training, monkeypatch, algorithm):
    assert cli(*training, "--out", "first", "--algorithm", algorithm, "--lr", 0.01)[0] == 0
    monkeypatch.chdir("first")
    assert cli("train", "--config", "config.toml", "--out", "again", "--steps", 3)[0] == 0
    first, again = tiny.lines("samples.jsonl"), tiny.lines("again/samples.jsonl")
    assert again[: len(first)] == first and again[-1]["step"] == 3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--data", "nowhere.jsonl"], "nowhere.jsonl"),
        (["--eval-data", "data/none.csv"], "data/none.csv"),
        (["--prompt-column", "question"], "'question'"),
        (["--model", "./no/such/model"], "./no/such/model"),
        (["--reward", "none.py:score"], "none.py"),
        (["--reward", "mine.py:scor"], "Did you mean 'score'"),
        (["--reward", "mine.py:score"], "'solution'"),
        (["--reward", "no_such_module:f"], "no_such_module"),
        (["--reward", "maths"], "'maths'"),
        (["--reward", "regex:("], "'('"),
        (["--reward", "exact", "--answer-column", "gold"], "'gold'"),
        (["--config", "none.toml"], "none.toml"),
        (["--steps", "many"], "steps cannot be 'many'"),
        (["--group_size", 2], "--group-size"),
        (["--out", "."], "not an empty folder"),
    ],
)
def test_a_mistake_is_named_before_any_training(cli, training, change, named):
    Path("mine.py").write_text("def score(completions, solution): ...")
    command, *usual = *training, "--out", "run"
    flags = dict(zip(usual[::2], usual[1::2], strict=True))
    flags |= dict(zip(change[::2], change[1::2], strict=True))
    status, out, err = cli(command, *(part for pair in flags.items() for part in pair))
    assert (status, out) == (2, "") and named in err and "Traceback" not in err
    assert not Path("run").exists()


def test_a_run_never_overwrites_another(cli, training):
    cli(*training, "--out", "run")
    before = Path("run/metrics.jsonl").read_text()
    for extra in ([], ["--resume"]):
        assert cli(*training, "--out", "run", *extra)[0] == 2
    assert Path("run/metrics.jsonl").read_text() == before


def test_text_stays_text_on_the_terminal(cli, training):
    Path("prompts.jsonl").write_text(json.dumps({"prompt": "[bold]a[/x] \x1b]0;title\x07 :smile:"}))
    _, _, err = cli(*training, "--out", "run")
    assert "[bold]a[/x] \\x1b]0;title\\x07 :smile:" in err and "\x1b]" not in err


def test_data_prints_rows_as_training_reads_them(cli):
    status, out, _ = cli("data", "prompts.jsonl", "--chat")
    first = json.loads(out.splitlines()[0])
    assert status == 0 and first == {"prompt": [{"role": "user", "content": "ab"}], "answer": "1"}


def test_the_demo_ends_with_before_and_after(cli, model_folder, monkeypatch):
    small = {"model": model_folder, "reward": tiny.share_of_a, "steps": 2, "eval_samples": 1}
    monkeypatch.setattr(reviews, "SETTINGS", reviews.SETTINGS | small)
    status, out, _ = cli("demo")
    last = tiny.lines("runs/reviews/evals.jsonl")[-1]
    assert status == 0 and "Before" in out and f"{last['reward/mean']:.3f}" in out


def test_the_demo_holds_its_test_openings_out():
    train, test = (set(reviews.SETTINGS[k].read_text().splitlines()) for k in ("data", "eval_data"))
    assert len(test) >= 30 and not train & test


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("from afterword.cli.main import build_parser; build_parser().format_help()", "torch"),
        (
            "import afterword.objectives, afterword.conformance, afterword.diagnostics",
            "transformers",
        ),
    ],
)
def test_light_imports(code, heavy):
    subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; sys.exit({heavy!r} in sys.modules)"],
        check=True,
    )


def test_another_algorithm_on_a_runs_config_is_that_algorithm(cli, training):
    cli(*training, "--out", "first", "--clip-low", 0.1)
    assert (
        cli("train", "--config", "first/config.toml", "--algorithm", "grpo", "--out", "next")[0]
        == 0
    )
    config = tomllib.loads(Path("next/config.toml").read_text())
    derived = config["derived"]
    assert (derived["kl_coef"], derived["aggregation"]) == (0.04, "row_mean")
    assert config["clip_low"] == 0.1


def test_a_model_with_no_tokenizer_is_refused(cli):
    tiny.model("gpt2").save_pretrained("bare")
    status, _, err = cli("generate", "--model", "bare", "--prompt", "a")
    assert status == 2 and "bare" in err


def test_help_grows_from_one_screen_to_every_flag(cli, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def shown(*flags):
        with pytest.raises(SystemExit):
            cli("train", *flags)
        return capsys.readouterr().out

    usual, klpo = shown("--help"), shown("--help", "--algorithm", "klpo")
    assert len(usual.splitlines()) <= 40 and "--reward" in usual and "--klpo-beta" not in usual
    assert "--reward" in klpo and "--klpo-beta" in klpo and "--memory-slots" not in klpo
    assert "--memory-slots" in shown("--help-all")
