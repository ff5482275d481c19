"""The memory itself, and training through it."""

import copy
import io
import json
import math
import random
from functools import partial

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword import UsageError
from afterword.demos import memory as demo
from afterword.doctor.findings import findings
from afterword.doctor.history import read_history
from afterword.methods.memory.hooks import Reading
from afterword.methods.memory.learner import TurnPPO
from afterword.methods.memory.networks import Memory, MemoryShape
from afterword.methods.memory.policy import Answer, MemoryPolicy, Past
from afterword.methods.memory.replay import Replay
from afterword.model.policy import Policy

GATES = ["sigmoid", "slot", "static", "none"]
RESETS = ["learned", "normal", "standard", "uniform", "ones", "zeros"]
BASE = {"memory": True, "data": tiny.EPISODES, "group_size": None, "memory_slots": 4}


def new_memory(gate="sigmoid", reset="learned", trained=True):
    torch.manual_seed(1)
    memory = Memory(MemoryShape(32, 2, 4, 16, gate, reset))
    for reader in memory.reader if trained else ():
        torch.nn.init.normal_(reader.output.weight, std=0.3)
    return memory


def plain_reading(memory_policy, answers):
    """The oracle of `Replay`: write each answer's past alone, in one graph with its loss."""
    states = []
    for answer in answers:
        past = answer.past
        state = memory_policy.memory.reset(past.seed)[None]
        for turn, ids in enumerate(past.writes[: answer.written]):
            state = memory_policy.write(state, [0], [ids])
            state = state.detach() if turn < past.carried else state
        states.append(state)
    return Reading(memory_policy.memory, memory_policy.layers, torch.cat(states))


def new_memory_policy(model=None, fast=True, **options):
    policy = Policy(model or tiny.model(), tiny.tokenizer(), fast=fast)
    memory_policy = MemoryPolicy(policy, new_memory(**options), {})
    policy.layer_hook = partial(plain_reading, memory_policy)
    return memory_policy


def answers():
    """Three episodes of unequal length, which ask the same; the last starts from a used memory."""
    pasts = [
        Past((0,), [(7, 8, 9), (10,), (11, 12, 13, 14)]),
        Past((1,), [(15, 16)]),
        Past((2,), [(17, 18), (9, 8), (19, 20, 21)], carried=1),
    ]
    places = [(0, 1, (8, 2)), (0, 3, (9, 10, 2)), (1, 1, (8, 2)), (2, 3, (12,))]
    return [
        Answer(prompt_ids=(4, 7, 7), response_ids=ids, past=pasts[episode], written=written)
        for episode, written, ids in places
    ]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3"])
def test_a_new_memory_leaves_the_model_exactly_as_it_was(kind):
    memory_policy = new_memory_policy(tiny.model(kind), trained=False)
    ids = torch.tensor([[4, 7, 8, 9]])
    before = memory_policy.policy.model(ids).logits
    with Replay(memory_policy).reading(answers()[:1])([0], [4]):
        assert torch.equal(memory_policy.policy.model(ids).logits, before)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_fast_and_plain_paths_agree_in_values_and_gradients(kind):
    results = []
    for fast in (True, False):
        memory_policy = new_memory_policy(tiny.model(kind, attn_implementation="eager"), fast)
        assert memory_policy.policy.path.shares_prompts == fast
        logprobs = memory_policy.policy(answers()).logprobs
        (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
        results.append(
            (logprobs, *map(tiny.flat_gradient, (memory_policy.memory, memory_policy.policy)))
        )
    (ours, *our_gradients), (theirs, *their_gradients) = results
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert max(map(tiny.relative_gap, our_gradients, their_gradients)) < 1e-4


@pytest.mark.parametrize("reset", RESETS)
def test_a_row_does_not_depend_on_its_batch_mates(reset):
    memory_policy = new_memory_policy(reset=reset)
    together = memory_policy.policy(answers()).logprobs
    alone = [new_memory_policy(reset=reset).policy([row]).logprobs for row in answers()]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-5, rtol=0)
    assert (alone[0] - alone[2]).abs().max() > 1e-2  # the same words, from another memory


@pytest.mark.parametrize("gate", GATES)
def test_the_last_turn_has_gradient_at_the_first_write(gate):
    memory_policy, (_, last, _, carried) = new_memory_policy(gate=gate), answers()
    memory_policy.encode([*last.past.writes, *carried.past.writes])
    features = {ids: x.clone().requires_grad_() for ids, x in memory_policy._features.items()}
    memory_policy._features |= features
    memory_policy.policy([last, carried]).logprobs.sum().backward()
    assert features[last.past.writes[0]].grad.norm() > 1e-3
    assert features[carried.past.writes[0]].grad is None  # another episode's turn


@pytest.mark.parametrize("reset", ["learned", "normal"])
@pytest.mark.parametrize("passes", [[[0, 1, 2, 3]], [[0], [3, 1], [2]], [[1], [0, 3]]])
def test_a_replay_gives_the_values_and_gradient_of_writing_each_past_alone(reset, passes):
    results = []
    for is_plain in (False, True):
        memory_policy, rows, seen = new_memory_policy(reset=reset), answers(), []
        replay = Replay(memory_policy)
        if not is_plain:
            memory_policy.policy.layer_hook = replay.reading
        for part in passes:
            seen.append(logprobs := memory_policy.policy([rows[i] for i in part]).logprobs)
            (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
        replay.backward()
        memory = memory_policy.memory
        results.append(
            (torch.cat(seen).detach(), *map(tiny.flat_gradient, (memory.reader, memory.writer)))
        )
    assert max(map(tiny.relative_gap, *results)) < 1e-4


@pytest.mark.parametrize("method", ["supervised", "rl"])
def test_an_update_writes_each_turn_twice_however_many_passes_it_takes(train, monkeypatch, method):
    """Once for the states, and once for their gradient."""
    write, written, marks = Memory.write, [], []

    def counted(memory, states, features):
        written.extend(features)
        return write(memory, states, features)

    class Mark(afterword.Callback):
        def on_batch(self, run, _=None):
            marks.append(len(written))

        on_update = on_batch

    monkeypatch.setattr(Memory, "write", counted)
    data = [{"query": "a", "interactions": [{"query": "b", "answer": "c"}] * 12}]
    options = {"stages": [{"method": method}], "max_batch_tokens": 1, "max_new_tokens": 1}
    train(**BASE | {"data": data}, **options, steps=1, callbacks=[Mark()])
    updates = 2 if method == "rl" else 1
    assert [count - marks[0] for count in marks[1:]] == [24, 48][:updates]


def test_a_memory_is_centred_on_the_turns_that_it_is_shown():
    memory_policy, turns = (
        new_memory_policy(),
        [((4, 7, 8), (9, 2)), ((4, 10), ()), ((4, 11), (12,))],
    )
    memory_policy.centre_on(turns)
    ends = []
    memory_policy.layers[0].register_forward_hook(lambda *call: ends.append(call[-1][0, -1]))
    for query in ((4, 7, 8), (4, 11)):
        memory_policy.policy.model(torch.tensor([query]))
    expected = torch.nn.functional.rms_norm(torch.stack(ends), (32,)).mean(0)
    torch.testing.assert_close(memory_policy.memory.reader[0].centre, expected)
    memory_policy.encode(query + answer for query, answer in turns)
    features = torch.cat(list(memory_policy._features.values()))
    torch.testing.assert_close(memory_policy.memory.writer[1].centre, features[:, 1].mean(0))


def test_turns_that_are_read_once_give_the_gradient_of_reading_them_anew(train, monkeypatch):
    kept = train(**BASE, steps=4).folder
    monkeypatch.setattr(MemoryPolicy, "keep", lambda *_: None)
    anew = train(**BASE, steps=4).folder
    ours, theirs = ([x["grad_norm"] for x in tiny.lines(f / "metrics.jsonl")] for f in (kept, anew))
    assert ours == pytest.approx(theirs, rel=1e-4)


@given(st.sampled_from(GATES), st.sampled_from(RESETS), st.floats(1e-3, 1e3))
def test_a_state_keeps_its_size_and_stays_bounded(gate, reset, scale):
    memory = new_memory(gate, reset)
    start = state = memory.reset((0,))[None].detach()
    with torch.no_grad():
        for turn in range(40):
            state = memory.write(state, [scale * torch.randn(1 + turn % 5, 2, 32)])
    assert state.shape == start.shape and state.abs().max() <= max(start.abs().max(), 4) + 1e-4


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A run whose memory is already read."""
    stages = [{"method": "supervised", "steps": 3, "lr": 0.02}]
    options = {"stages": stages, "steps": None, "memory_reset": "normal"}
    return tiny.train(tmp_path_factory.mktemp("started"), **BASE | options).folder


@pytest.mark.parametrize("forcing", [False, True])
def test_every_ratio_is_one_before_the_first_update(train, started, forcing):
    stages = [{"reset_ratio": 0.5, "teacher_forcing": forcing}]
    run = train(**BASE, model=started, stages=stages, steps=4, temperature=0.7)
    assert {row.past.carried > 0 for batch in run.watch.batches for row in batch} == {True, False}
    lines = tiny.lines(run.folder / "metrics.jsonl")
    assert all(line["mismatch/max"] < 1e-4 and line["grad_norm"] > 0 for line in lines)


@pytest.mark.parametrize("forcing", [False, True])
def test_the_model_sees_one_query_and_the_memory_gets_the_whole_turn(train, forcing):
    turns = [{"query": "cd", "answer": "1"}, {"query": "ef", "answer": "2"}]
    data = [{"query": "ab", "answer": "0", "interactions": turns}]
    run = train(**BASE | {"data": data}, stages=[{"teacher_forcing": forcing}], steps=1)
    (first, second), text = run.watch.batches[0], tiny.tokenizer().decode
    assert text(second.prompt_ids) == "<turn><unk>:ef<eos><turn>a:"
    opening, written = map(text, second.past.writes[: second.written])
    assert opening.endswith("ab<eos><turn>a:0<eos>")
    assert written == text(first.prompt_ids) + ("1<eos>" if forcing else text(first.response_ids))


def test_no_episode_is_dropped_and_resets_do_not_depend_on_the_batch(train):
    seen = []
    for size in (2, 5):
        stages = [{"epochs": 2, "reset_ratio": 0.5}]
        run = train(**BASE, stages=stages, steps=None, prompts_per_step=size, lr=0)
        assert run.step == 2 * math.ceil(len(tiny.EPISODES) / size)
        rows = [row for batch in run.watch.batches for row in batch]
        assert len(rows) == 2 * sum(len(episode["interactions"]) for episode in tiny.EPISODES)
        seen.append([(row.row, row.past.carried, row.response_ids) for row in rows])
    assert seen[0] == seen[1]


@pytest.mark.parametrize("method", ["supervised", "rl"])
def test_micro_batches_do_not_change_the_gradient(train, started, method):
    options = BASE | {"model": started, "steps": 1}
    options["stages"] = [{"method": method, "lr": {"model": 1e-5, "writer": 1e-5, "reader": 1e-5}}]
    whole, cut = (train(**options, max_batch_tokens=size) for size in (4096, 16))
    assert tiny.relative_gap(cut.watch.gradients[0], whole.watch.gradients[0]) < 1e-4
    assert cut.metrics["grad_norm"] == pytest.approx(whole.metrics["grad_norm"], rel=1e-4)


def test_advantages_run_over_turns_and_stop_at_the_end_of_an_episode(train, monkeypatch):
    compute, seen = TurnPPO.advantages, []
    monkeypatch.setattr(TurnPPO, "advantages", lambda *a: seen.append(compute(*a)) or seen[-1])
    options = {"stages": [{}], "gamma": 0.5, "lam": 1, "normalize_advantages": False, "steps": 1}
    run = train(**BASE, **options, reward=lambda completions: [1] * len(completions))
    rows, (advantages, _) = run.watch.batches[0], seen[0]
    for place, row in enumerate(rows):  # the critic starts at 0
        later = sum(other.group == row.group for other in rows[place + 1 :])
        tokens = advantages[place, : len(row.response_ids)].tolist()
        assert tokens == pytest.approx([2 - 0.5**later] * len(tokens))


def test_each_stage_trains_its_own_parts(train, started):
    before, model = Memory.load(started / "memory.safetensors").state_dict(), tiny.model()
    run = train(**BASE, model=started, stages=[{"lr": {"writer": 0.01}}])
    after = Memory.load(run.folder / "memory.safetensors").state_dict()
    changed = {name.split(".")[0] for name in before if not before[name].equal(after[name])}
    assert changed == {"writer"}
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_stages_end_by_length_by_score_and_by_patience(train):
    class Ends(afterword.Callback):
        def on_stage_end(self, run, stage):
            ends.append((stage, run.step))

    ends, stages = [], [{"method": "supervised", "steps": 3}, {"stop_at": 1}, {"patience": 2}]
    options = {"reward": lambda completions: [1] * len(completions), "eval_data": tiny.EPISODES}
    run = train(**BASE, **options, stages=stages, steps=50, callbacks=[Ends()])
    assert ends == [(1, 3), (2, 5), (3, 11)]  # an epoch is two steps
    assert [line["step"] for line in run.evaluations] == [0, 2, 3, 5, 7, 9, 11]


@pytest.mark.parametrize(
    ("stage", "modes"),
    [
        ({}, ["standard"] * 3),
        ({"turns": 2}, ["standard"] * 2),
        ({"strategy": "single-step"}, ["standard"]),
        ({"strategy": "long-range"}, ["negative", "standard", "long-range"]),
        ({"strategy": "long-range", "turns": 1}, ["long-range"]),
    ],
)
def test_strategies(train, stage, modes):
    def reward(mode, history):
        assert (mode, list(map(len, history))) == (modes, list(range(1, len(modes) + 1)))
        return [0] * len(mode)

    data = [max(tiny.EPISODES, key=lambda episode: len(episode["interactions"]))]
    run = train(**BASE | {"data": data}, stages=[stage], reward=reward, steps=1)
    assert len(run.watch.batches[0]) == len(modes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": [{}, {}]}, "Stage 1 would never end"),
        ({"stages": [{"epoch": 1}]}, "stage 1.*epochs"),
        ({"stages": [{"stop_at": 1}]}, "needs eval_data"),
        ({"memory_banks": 3}, "the model's 2 layers"),
        ({"data": tiny.PROMPTS}, "has no episodes"),
        ({"data": [{"query": "a", "answer": "b", "interactions": []}]}, "no scored turn"),
        ({"data": [{"query": "a", "interactions": [{"q": "a"}]}]}, "turn 2 has no query"),
        ({"data": [{"query": "a" * 300, "interactions": [{"query": "a", "answer": 1}]}]}, "turn 1"),
    ],
)
def test_mistakes_are_named(train, settings, message):
    with pytest.raises(UsageError, match=message):
        train(**BASE | settings)


def test_chat_messages_and_a_csv_file_train_as_episodes_do(train, tmp_path):
    def messages(episode):
        turns = [episode, *episode["interactions"]]
        roles = {"user": "query", "assistant": "answer"}
        return [{"role": r, "content": turn[key]} for turn in turns for r, key in roles.items()]

    rows = [
        ";".join([x["query"], x["answer"], '"{}"'.format(json.dumps(turns).replace('"', '""'))])
        for x in tiny.EPISODES
        for turns in [x["interactions"]]
    ]
    (tmp_path / "episodes.csv").write_text("\n".join(["Query;Answer;Interactions", *rows]))
    forms = [[{"messages": messages(x)} for x in tiny.EPISODES], tmp_path / "episodes.csv"]
    expected = tiny.lines(train(**BASE).folder / "samples.jsonl")
    for data in forms:
        assert tiny.lines(train(**BASE | {"data": data}).folder / "samples.jsonl") == expected


def test_a_saved_conversation_goes_on_as_it_would_have(started, train, tmp_path):
    model = afterword.MemoryModel(started, max_new_tokens=8)
    state = model.write("ab", "c", model.reset())
    kept = copy.deepcopy(state)
    model.save(state, tmp_path / "state")
    answer, after = model.reply("d?", state)
    assert state.equal(kept) and not after.equal(state)

    again = afterword.MemoryModel(started, max_new_tokens=8)
    other_answer, other_after = again.reply("d?", again.load(tmp_path / "state"))
    assert other_answer == answer and other_after.equal(after)
    with pytest.raises(UsageError, match="another model's memory"):
        afterword.MemoryModel(train(**BASE).folder).load(tmp_path / "state")


def test_rl_learns_to_recall_and_only_through_the_memory(tmp_path, cli, monkeypatch):
    """The demo's task, without fillers. Chance is 1 in 8."""
    generator = random.Random(0)
    form, data, test = (
        [demo.episode(generator, 0, truthful) for _ in range(count)]
        for count, truthful in ((1280, False), (1280, True), (400, True))
    )
    stages = [
        {"method": "supervised", "data": form, "epochs": 4, "lr": {"model": 3e-3}},
        {"data": data, "epochs": 30, "stop_at": 0.9},
    ]
    options = demo.SETTINGS | {"prompts_per_step": 64, "report": False, "trackers": "none"}
    run = afterword.train(
        **demo.new_model(0), **options, stages=stages, eval_data=test[:128], out="run"
    )
    assert [line for line in run.evaluations if line["stage"] == 1][-1]["reward/mean"] < 0.25
    assert not findings(read_history("run"))

    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, test[128:])))
    command = "eval --model run --data test.jsonl --reward exact --max-new-tokens 3"
    intact, wiped, shuffled = (
        json.loads(cli(*command.split(), "--memory-control", control)[1])
        for control in ("intact", "wiped", "shuffled")
    )
    assert min(intact["reward/mean"], shuffled["donor/match"]) > 0.8
    assert max(wiped["reward/mean"], shuffled["reward/mean"]) < 0.22

    def chat(text):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return cli("chat", "--model", "run", "--temperature", 0, "--state", "state")[1].split("\n")

    chat("set kite gold\n")
    assert chat("get kite\n")[0] == "gold"
