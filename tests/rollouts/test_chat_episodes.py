"""Chats in episodes, in a memory, and in a reward model."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import chats
import pytest
import tiny
import torch
import transformers
from chats import TIDE, reply, user

import afterword
from afterword import UsageError
from afterword.sampling.sampler import PolicySampler
from afterword.trajectory import Trajectory

ANALYSIS = "<|channel|>analysis<|message|>Muse<|end|><|start|>assistant"


def environment(observation, first=None, turns=2):
    class Fixed:
        def reset(self):
            self.turns = itertools.count(1)
            return first

        def step(self, action):
            return observation, 0.0, next(self.turns) == turns

    return Fixed


@pytest.fixture
def play(monkeypatch, train):
    """One episode, in which the model says `texts` in turn."""

    def run(tokenizer, texts, model=None, **settings):
        said = iter(texts)

        def sample(sampler, requests, sampling):
            ids = tuple(tokenizer.encode(next(said)))
            numbers = dict.fromkeys(["sampler_logprobs", "sampler_entropies"], (0.0,) * len(ids))
            text = sampler.policy.codec.completion((), ids)
            return [
                Trajectory(prompt_ids=x.prompt_ids, response_ids=ids, completion=text, **numbers)
                for x in requests
            ]

        monkeypatch.setattr(PolicySampler, "sample", sample)
        small = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "data": [[user("Quince")]]}
        model = model or chats.model(tokenizer)
        return train(model=model, tokenizer=tokenizer, **small | settings).watch.batches[0][0]

    return run


def test_gpt_oss_reaches_its_second_turn_without_its_earlier_thinking(play):
    tokenizer = chats.tokenizer("gptoss", "<|return|>")
    text = f"{ANALYSIS}<|channel|>final<|message|>Medlar<|return|>"
    episode = play(tokenizer, [text, text], env=environment("Damson"))
    messages = [user("Quince"), reply("Medlar"), user("Damson")]
    own = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert chats.trained(episode.rows, tokenizer)[1] == (own, text) and episode.reward is not None


@pytest.mark.parametrize(
    ("name", "endings", "text", "answered"),
    [
        (
            "gptoss",
            ["<|return|>", "<|call|>"],
            f"{ANALYSIS}<|channel|>commentary to=functions.tide<|message|>{{}}<|call|>",
            '<|start|>functions.tide to=assistant<|channel|>commentary<|message|>"Noon"<|end|>'
            "<|start|>assistant",
        ),
        (
            "gemma4",
            ["<turn|>", "<|tool_response>"],
            "<|tool_call>call:tide{}<tool_call|><|tool_response>",
            'response:tide{value:<|"|>Noon<|"|>}<tool_response|>',
        ),
    ],
    ids=["gpt-oss", "gemma"],
)
def test_a_tools_result_follows_a_call_as_it_was_sampled(play, name, endings, text, answered):
    tokenizer = chats.tokenizer(name, endings[0])
    model = chats.model(tokenizer, eos_token_id=tokenizer.convert_tokens_to_ids(endings))
    env = environment([{"role": "tool", "content": "Noon"}], turns=3)
    data = [{"prompt": [user("Quince")], "tools": [TIDE]}]
    episode = play(tokenizer, [text] * 3, model, env=env, data=data)
    assert tokenizer.decode(episode.response_ids) == answered.join([text] * 3)


def test_a_rows_template_arguments_hold_for_a_prompt_from_reset_and_every_turn(play):
    tokenizer = chats.tokenizer("qwen3", "<|im_end|>")
    data = [{"prompt": "a", "chat_template_kwargs": {"enable_thinking": False}, "tools": [TIDE]}]
    env = environment("Damson", [user("Quince")])
    episode = play(tokenizer, ["Medlar<|im_end|>"] * 2, env=env, data=data)
    contexts = [context for context, _ in chats.trained(episode.rows, tokenizer)]
    assert [x.endswith("</think>\n\n") and "Highwater" in x for x in contexts] == [True, True]


def test_an_episode_goes_on_from_a_prefill_in_one_reply(play):
    tokenizer = chats.tokenizer("qwen2_5", "<|im_end|>")
    data = [[user("Quince"), reply("Med")]]
    episode = play(tokenizer, ["lar<|im_end|>"] * 2, env=environment("Damson"), data=data)
    assert "\nMedlar<|im_end|>\n<|im_start|>user" in chats.trained(episode.rows, tokenizer)[1][0]


@pytest.mark.parametrize("reward", ["math", "exact", "regex:42"])
@pytest.mark.parametrize(("last", "score"), [("I give up</s>", 0), ("42</s>", 1)])
def test_built_in_rewards_read_the_model_and_not_the_environment(play, reward, last, score):
    settings = {"env": environment(" \\boxed{42} "), "data": [{"prompt": "a", "answer": "42"}]}
    episode = play(chats.tokenizer("qwen3"), ["Hm</s>", last], reward=reward, **settings)
    assert episode.reward == score


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("env", [environment("a\ud83d"), environment("a", first="\udc00")])
def test_half_a_surrogate_pair_loses_only_its_episode(train, env, chat):
    class Mostly(env):
        def reset(self, prompt):
            self.is_bad, first = prompt in ("ab", [user("ab")]), super().reset()
            return first if self.is_bad else None

        def step(self, action):
            return super().step(action) if self.is_bad else ("", 0.0, True)

    run = train(env=Mostly, chat=chat, steps=1, shuffle=False)
    failures = [row.notes.get("failure", "") for row in run.watch.batches[0]]
    assert ["surrogate" in failure for failure in failures] == [True] * 4 + [False] * 8


def test_the_log_holds_the_prompt_that_reset_gave(train):
    run = train(env=environment("a", first="hh"), steps=1)
    assert {line["prompt"] for line in tiny.lines(run.folder / "samples.jsonl")} == {"hh"}


@pytest.mark.parametrize(("longest", "penalty"), [(25, 0), (56, -0.5)])
def test_the_overlong_penalty_holds_each_turn_against_the_limit(play, longest, penalty):
    texts = ["a" * (length - 1) + "</s>" for length in (25, longest, 25)]
    settings = {"env": environment("", turns=3), "max_new_tokens": 64, "overlong_buffer": 16}
    episode = play(chats.tokenizer("qwen3"), texts, data=["a"], **settings)
    assert episode.reward_parts["overlong"] == penalty


def test_klpo_with_lora_goes_on_after_a_step_in_which_every_reset_failed(train):
    resets = itertools.count()

    class Flaky(environment("a")):
        def reset(self):
            super().reset()
            if next(resets) < 12:
                raise OSError("not up yet")

    run = train(algorithm="klpo", lora_rank=2, env=Flaky)
    assert run.metrics["grad_norm"] > 0


def memory_run(out, **settings):
    stages = [{"method": "supervised", "steps": 2}]
    defaults = {"data": tiny.EPISODES, "group_size": None, "stages": stages, "reward": None}
    return tiny.train(out, memory=True, algorithm=None, **defaults | settings)


def test_memorys_gradient_is_finite_where_a_hidden_state_is_zero(tmp_path):
    tokenizer = tiny.tokenizer(template="<pad>" + tiny.TEMPLATE)
    stages = [{"method": "supervised", "steps": 2, "lr": {"reader": 0.01, "model": 0.01}}]
    run = memory_run(tmp_path, tokenizer=tokenizer, stages=stages)
    assert 0 < run.metrics["grad_norm"] < torch.inf


def test_memory_takes_parts_and_ends_answers_as_the_template_does(tmp_path):
    tokenizer = chats.tokenizer("gptoss", "<|return|>")
    messages = [user("a"), reply("b"), user([{"type": "text", "text": "c"}]), reply("Medlar")]
    settings = {"model": chats.model(tokenizer), "tokenizer": tokenizer}
    run = memory_run(tmp_path, data=[{"messages": messages}], **settings)
    answer = tokenizer.decode(run.watch.batches[0][0].action_ids)
    assert answer == "<|channel|>final<|message|>Medlar<|return|>"


def test_threads_can_share_a_memory_model(tmp_path):
    model = afterword.MemoryModel(memory_run(tmp_path).folder, max_new_tokens=8)
    together = threading.Barrier(4)

    def converse(query, wait=together.wait):
        wait()
        state, answers = model.write(query, "a", model.reset()), []
        for _ in range(3):
            answer, state = model.reply(query, state)
            answers.append(answer)
        return answers, state.tolist()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(converse, tiny.PROMPTS[:4]))
    assert found == [converse(query, lambda: None) for query in tiny.PROMPTS[:4]]


def test_a_live_classifier_scores_chats_in_parts_and_is_left_as_it_was(train, tmp_path):
    config = tiny.model(num_labels=1, attention_dropout=0.5).config
    made = transformers.AutoModelForSequenceClassification.from_config(config)
    with pytest.raises(UsageError, match="Cannot find the tokenizer"):
        train(reward=made)
    made.save_pretrained(folder := tmp_path / "judge")
    (tokenizer := tiny.tokenizer()).save_pretrained(folder)
    live = transformers.AutoModelForSequenceClassification.from_pretrained(folder).train()
    run = train(reward=live, data=[[user([{"type": "text", "text": "ab"}])]], steps=1)
    assert live.training
    row = run.watch.batches[0][0]
    ids = tokenizer.apply_chat_template([user("ab"), reply(row.completion)], return_tensors="pt")
    assert row.reward == pytest.approx(live.eval()(**ids).logits.item(), abs=1e-5)
