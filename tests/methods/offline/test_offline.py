import json
import math
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import afterword
from afterword import UsageError, make_experience
from afterword.demos import offline as demo
from afterword.demos.random_walks import Graph
from afterword.methods.offline.q_heads import FILE_NAME, QHeads
from afterword.objectives import ilql_terms

TOKENIZER = tiny.tokenizer()
SAMPLES, REWARDS = [("a", "bc"), ("a", "d"), ("hh", "e", "f", "gg")], [1, 2, 6]


@pytest.fixture
def train(tmp_path):
    def run(name="run", **settings):
        defaults = {
            "steps": 2,
            "precision": "fp32",
            "device": "cpu",
            "quiet": True,
            "report": False,
            "trackers": "none",
            "checkpoint_every": 0,
        }
        if "data" not in settings:
            defaults |= {"samples": SAMPLES, "rewards": REWARDS}
        watch = tiny.Watch()
        live = {
            "model": tiny.model(tie_word_embeddings=True),
            "tokenizer": TOKENIZER,
            "algorithm": "ilql",
        }
        result = afterword.train(
            out=tmp_path / name, callbacks=[watch], **defaults | live | settings
        )
        result.watch = watch
        return result

    return run


def heads_at(run, text):
    """Q for each head and token, and V, after each token of `text`."""
    heads = QHeads.load(run.folder / FILE_NAME, torch.device("cpu"))
    hidden = run.model.model(**TOKENIZER(text, return_tensors="pt")).last_hidden_state[0]
    return torch.stack([head(hidden) for head in heads.online]), heads.value(hidden)[:, 0]


@pytest.mark.parametrize(
    ("options", "ids", "places", "actions", "states"),
    [
        ({}, [5, 6, 7, 8, 9, 10, 2], [1, 2, 4, 5], [7, 8, 10, 2], [1, 2, 4, 5, 6]),
        ({"max_length": 5, "truncate": "right"}, [5, 6, 7, 8, 9], [1, 2], [7, 8], [1, 2, 4]),
        (
            {"max_length": 5, "truncate": "left"},
            [1, 8, 9, 10, 2],
            [0, 2, 3],
            [8, 10, 2],
            [0, 2, 3, 4],
        ),
    ],
)
def test_the_worked_example(options, ids, places, actions, states):
    samples = ["a", "b", ("<think></think>", "ab", "c", "d")]
    *others, last = make_experience(samples, [1, 2, 6], TOKENIZER, **options)
    assert (last.ids, last.action_indices, last.actions, last.state_indices) == (
        ids,
        places,
        actions,
        states,
    )
    assert last.continues == [1] * len(places) + [0] and last.cut == bool(options)
    assert last.rewards == pytest.approx([0] * (len(places) - 1) + [1.134], abs=1e-3)
    assert [other.rewards[-1] for other in others] == pytest.approx([-0.756, -0.378], abs=1e-3)


def test_the_loss_check_and_the_capped_weight():
    inputs = {
        "q": torch.tensor([[0.5], [0.3]]),
        "target_q": torch.tensor([[0.4], [0.6]]),
        "values": torch.tensor([0.1]),
        "rewards": torch.ones(1),
        "continues": torch.tensor([False]),
        "logprobs": -torch.ones(1),
    }
    terms = ilql_terms(**inputs, q_logprobs=torch.tensor([[-1.0], [-2.0]]))
    assert [term.item() for term in terms] == pytest.approx([0.74, 0.063, 3, 1])
    assert ilql_terms(**inputs, awac_beta=1e4).cloning.item() == 100


@pytest.mark.parametrize("q_heads", [1, 2])
@pytest.mark.parametrize("max_batch_tokens", [1, 100])
def test_the_gradient_is_the_written_out_loss(train, q_heads, max_batch_tokens):
    settings = {"q_heads": q_heads, "max_batch_tokens": max_batch_tokens, "awac_beta": 2}
    run = train(steps=1, prompts_per_step=3, lr=0, value_lr=0, **settings)
    heads = QHeads.load(run.folder / FILE_NAME, torch.device("cpu"))
    model, total = tiny.model(tie_word_embeddings=True), 0
    for e in make_experience(SAMPLES, REWARDS, TOKENIZER):
        output = model(torch.tensor([e.ids]), output_hidden_states=True)
        hidden, at, u = output.hidden_states[-1][0], e.action_indices, torch.tensor(e.actions)
        v = heads.value(hidden[e.state_indices])[:, 0]
        y = torch.tensor(e.rewards) + 0.99 * torch.tensor(e.continues[1:]) * v[1:].detach()
        gap = (
            torch.stack([t(hidden[at])[range(len(u)), u] for t in heads.targets]).amin(0).detach()
            - v[:-1]
        )
        total += (torch.where(gap >= 0, 0.7, 0.3) * gap**2).sum()
        for head in heads.online:
            q = head(hidden[at])
            total += (
                (q[range(len(u)), u] - y) ** 2
            ).sum() + 0.1 * torch.nn.functional.cross_entropy(q, u, reduction="sum")
        total -= (
            (2 * gap.detach()).exp() * output.logits[0, at].log_softmax(-1)[range(len(u)), u]
        ).sum()
    (total / 9).backward()
    assert run.metrics["loss"] == pytest.approx(total.item() / 9, rel=1e-5)
    assert tiny.relative_gap(run.watch.gradients[0], tiny.flat_gradient(model)) < 1e-4
    whole = torch.cat([tiny.flat_gradient(model), tiny.flat_gradient(heads)])
    assert run.metrics["grad_norm"] == pytest.approx(whole.norm().item(), rel=1e-4)


def test_q_and_v_converge_to_the_expectile_values(train):
    """After "a", b earns +G and c earns -G, at the EOS that follows."""
    run = train(
        samples=[("a", "b"), ("a", "c")],
        rewards=[1, 0],
        prompts_per_step=2,
        steps=300,
        cql_scale=0,
        gamma=0.9,
        tau=0.8,
        lr=1e-3,
        value_lr=3e-3,
        lr_schedule="linear",
        target_alpha=0.3,
    )
    best = math.sqrt(0.5)
    q, v = heads_at(run, "ab")
    assert q[:, 1, 2].tolist() == pytest.approx([best] * 2, abs=0.01)
    assert q[:, 0, [8, 9]].flatten().tolist() == pytest.approx(
        [0.9 * best, -0.9 * best] * 2, abs=0.01
    )
    assert v.tolist() == pytest.approx([(0.8 - 0.2) * 0.9 * best, best], abs=0.01)

    def completions(**settings):
        lines = afterword.generate(
            model=run.folder, prompt="a", samples=40, top_k=2, max_new_tokens=1, **settings
        )
        return [line["completion"] for line in lines]

    assert 10 < completions(guidance=0).count("b") < 30
    assert completions(guidance=3).count("b") > 36
    assert "b" not in completions(guidance=3, forbidden_pairs=[(7, 8)])


def test_guided_decoding_is_the_formula_on_the_target_heads(train):
    run = train(steps=6, lr=0.01, value_lr=0.01, target_alpha=0.7)
    heads, ids = QHeads.load(run.folder / FILE_NAME, torch.device("cpu")), [7]
    while len(ids) < 7 and ids[-1] != 2:
        output = run.model(torch.tensor([ids]), output_hidden_states=True)
        hidden = output.hidden_states[-1][0, -1]
        shift = torch.minimum(*(target(hidden) for target in heads.targets))
        ids.append(int((output.logits[0, -1].log_softmax(-1) + 30 * shift).argmax()))
    (line,) = afterword.generate(
        model=run.folder, prompt="a", guidance=30, temperature=0, max_new_tokens=6, precision="fp32"
    )
    assert line["completion"] == TOKENIZER.decode([i for i in ids[1:] if i not in (0, 2)])


@pytest.mark.parametrize("rewards", [[3.0], [0.1, 0.1, 0.1]])
def test_one_score_or_equal_ones_give_zero_and_a_warning(rewards, caplog):
    experiences = make_experience(["a"] * len(rewards), rewards, TOKENIZER)
    assert {reward for e in experiences for reward in e.rewards} == {
        0
    } and "do not vary" in caplog.text


def test_no_token_spans_the_split_and_the_prompt_is_not_trained():
    core = Tokenizer(models.BPE({"<eos>": 0, "a": 1, ":": 2, "b": 3, ":b": 4}, [(":", "b")]))
    core.decoder = decoders.Fuse()
    merging = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    assert merging("a:b")["input_ids"] == [1, 4]
    assert make_experience(["a:b"], [0], merging, split_token=":")[0].ids == [1, 2, 3, 0]
    (with_bos,) = make_experience(["a:b"], [0], tiny.tokenizer(add_bos=True), split_token=":")
    assert with_bos.ids[0] == 1 and with_bos.actions == [8, 2]


@pytest.mark.parametrize(
    ("samples", "rewards", "options", "message"),
    [
        (["a:b", "ab"], [0, 1], {"split_token": ":"}, "Row 2 of samples does not contain"),
        (
            ["a", ("abcd", "e")],
            [0, 1],
            {"max_length": 3, "truncate": "right"},
            "Row 2 of samples has no output token",
        ),
        (["a", "b"], [0, math.nan], {}, "Row 2 of samples: 'reward' is nan"),
        (["a", "b"], [0, None], {}, "Row 2 of samples: 'reward' is None"),
        (["a", "b"], [0], {}, "2 samples and 1 rewards"),
        ([("a", "b", "c")], [0], {}, "Row 1 of samples has 3 turns"),
        ([[7, 999]], [0], {}, "Row 1 of samples has an id outside"),
    ],
)
def test_bad_samples_are_named(samples, rewards, options, message):
    with pytest.raises(UsageError, match=message):
        make_experience(samples, rewards, TOKENIZER, **options)


def test_a_dialogue_has_one_ending_and_cut_rows_are_reported(train, capsys):
    dialogue = ("a1", "b1", "a2", "b2")
    run = train(samples=[dialogue], rewards=[1], prompts_per_step=1, q_heads=1)
    assert TOKENIZER.decode(run.watch.batches[0][0].action_ids) == "b1b2<eos>"
    run = train("cut", samples=[dialogue], rewards=[1], max_length=7, truncate="right")
    assert TOKENIZER.decode(run.watch.batches[0][0].action_ids) == "b1b"
    assert "1 samples were cut to 7 tokens" in capsys.readouterr().err


def test_targets_move_at_every_due_step_and_by_default_enough(train, capsys):
    def first_layers(name, **settings):
        heads = QHeads.load(train(name, **settings).folder / FILE_NAME, torch.device("cpu"))
        return heads.online[0].first.weight, heads.targets[0].first.weight

    start, _ = first_layers("start", value_lr=0)
    online, target = first_layers(
        "moved", steps=3, target_every=3, target_alpha=0.25, value_lr=0.01
    )
    torch.testing.assert_close(target, 0.25 * online + 0.75 * start)
    assert "random start" in capsys.readouterr().err
    settings = train("default", steps=20).settings
    assert settings["target_alpha"] * 20 / settings["target_every"] >= 4


def test_bare_text_trains_and_generates_behind_the_same_bos(train):
    run = train(samples=["ab", "cd"], rewards=[0, 1])
    assert run.watch.batches[0][0].prompt_ids == (1,)
    assert transformers.AutoTokenizer.from_pretrained(run.folder / "model")("a")["input_ids"] == [
        1,
        7,
    ]
    assert TOKENIZER("a")["input_ids"] == [7]


USER, REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"text": "ab", "reward": 2}], [("<bos>", "ab<eos>", 2)]),
        ([{"Prompt": "a", "Completion": "b", "Score": "-1.5"}], [("a", "b<eos>", -1.5)]),
        ([{"prompt": "a", "completion": "b", "label": False}], [("a", "b<eos>", 0)]),
        (
            [{"prompt": "a", "chosen": "b", "rejected": "c"}],
            [("a", "b<eos>", 1), ("a", "c<eos>", -1)],
        ),
        ([{"input_ids": [7, 8, 2], "reward": 1}], [("a", "b<eos>", 1)]),
        ([{"text": ["a", "b", "c", "d"], "reward": 1}], [("a", "bd<eos>", 1)]),
        (
            [{"messages": [USER, REPLY, USER, REPLY], "reward": 1}],
            [("<turn><unk>:a<eos><turn>a:", "b<eos>b<eos>", 1)],
        ),
        (
            [{"prompt": [USER], "completion": [REPLY], "reward": 1}],
            [("<turn><unk>:a<eos><turn>a:", "b<eos>", 1)],
        ),
        ([{"prompt": "a", "completion": "b", "reward": 1, "finish": "length"}], [("a", "b", 1)]),
    ],
)
def test_every_form_of_row(train, rows, expected):
    (batch,) = train(
        data=rows, steps=1, prompts_per_step=len(expected), shuffle=False
    ).watch.batches
    decode = TOKENIZER.decode
    assert [
        (decode(r.prompt_ids), decode(r.action_ids), r.reward_parts["score"]) for r in batch
    ] == expected


def test_supervised_training_on_the_best_rows(train):
    data = [
        {"prompt": "a", "completion": text, "reward": r}
        for text, r in zip("bcde", [0, 3, 1, 2], strict=True)
    ]
    run = train(
        algorithm="sft",
        data=data,
        eval_data=data,
        best_fraction=0.25,
        steps=30,
        lr=0.01,
        prompts_per_step=2,
    )
    assert (
        afterword.generate(model=run.folder, prompt="a", max_new_tokens=3)[0]["completion"] == "c"
    )
    assert run.evaluations[-1]["loss"] < 0.05 < run.evaluations[0]["loss"]
    assert run.metrics["mismatch/max"] is None and not (run.folder / FILE_NAME).exists()


def test_an_online_runs_samples_train_offline_and_reload(cli, model_folder):
    tiny.train("online", chat=True)
    command = [
        "train",
        "--algorithm",
        "ilql",
        "--model",
        model_folder,
        "--data",
        "online/samples.jsonl",
    ]
    status, _, err = cli(
        *command, "--steps", 5, "--lora-rank", 2, "--head-width", 8, "--out", "run"
    )
    assert status == 0 and "⟦" in err and "Reward: mean" in err and "over 24 samples" in err

    prompts = ["--model", "run", "--data", "prompts.jsonl", "--max-new-tokens", "5"]
    results = [
        json.loads(x)
        for x in cli("eval", *prompts, "--reward", "regex:a", "--guidance", 0, 9)[1].splitlines()
    ]
    assert [result["guidance"] for result in results] == [0, 9]
    generate = ["generate", *prompts, "--guidance", "900"]  # five steps leave Q small
    fresh = subprocess.run(
        [sys.executable, "-m", "afterword", *generate], capture_output=True, text=True, check=True
    )
    assert fresh.stdout == cli(*generate)[1] != cli("generate", *prompts, "--guidance", 0)[1]
    assert cli("generate", *prompts, "--model", "run/model", "--guidance", 1)[0] == 2
    assert "kl_coef would be ignored" in cli(*command, "--out", "other", "--kl-coef", 1)[2]


def test_a_fresh_process_reads_the_q_and_v_that_were_trained(train, monkeypatch):
    live, save = [], QHeads.save
    monkeypatch.setattr(QHeads, "save", lambda heads, path: live.append(heads) or save(heads, path))
    run = train(lr=0.01, value_lr=0.01)
    hidden = run.model.model(torch.tensor([[7, 8]])).last_hidden_state[0]
    torch.save([live[0].advantages(hidden), live[0].value(hidden)], run.folder / "expected.pt")
    script = """
import pathlib, torch, transformers
from afterword.methods.offline.q_heads import FILE_NAME, QHeads
heads = QHeads.load(pathlib.Path(FILE_NAME), torch.device("cpu"))
model = transformers.AutoModel.from_pretrained("model")
hidden = model(torch.tensor([[7, 8]])).last_hidden_state[0]
found = [heads.advantages(hidden), heads.value(hidden)]
torch.testing.assert_close(found, torch.load("expected.pt"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=run.folder, check=True)


def test_the_reference_graph():
    graph = Graph(1000)
    walks = graph.walks()
    assert graph.edges.sum() == 52 and walks[:3] == ["sda", "fda", "ebjnbdtkna"]
    assert graph.shortest[1:].tolist() == [
        3,
        4,
        2,
        4,
        3,
        5,
        5,
        3,
        3,
        3,
        4,
        4,
        2,
        5,
        4,
        4,
        4,
        3,
        4,
        4,
    ]
    assert fmean(map(graph.optimality, walks)) == pytest.approx(0.352, abs=5e-4)
    assert [graph.optimality(walk) for walk in ("sda", "sa", "ebjnbdtkna")] == [1, 0, 0]
    assert all(Graph(seed).shortest.max() < 10 for seed in range(30))


def test_the_demo_runs(cli, monkeypatch):
    monkeypatch.setitem(demo.SETTINGS, "steps", 2)
    monkeypatch.setattr(demo, "GUIDANCES", [5])
    status, out, _ = cli("demo", "offline")
    assert status == 0 and "Guidance 5" in out and Path("runs/offline", FILE_NAME).exists()
