"""DPO and reward models, through `afterword.train`."""

import math
from functools import partial

import chats
import peft
import pytest
import tiny
import torch
import transformers
from chats import reply, user
from small_runs import PAIRS

import afterword
from afterword import UsageError
from afterword.model.forward.fast import FastPath
from afterword.model.forward.head import Head
from afterword.rewards.classifier import Classifier
from afterword.rewards.reward import Completion, RewardBatch

BOTH = pytest.mark.parametrize("algorithm", ["dpo", "reward_model"])


@pytest.fixture
def train(train):
    return partial(train, data=PAIRS, reward=None, group_size=None, max_new_tokens=None)


def messages(capsys):
    return " ".join(capsys.readouterr().err.split())


def read_ids(side):
    """What a reward model reads: its last id is a placeholder."""
    return [*side.prompt_ids, *side.response_ids[:-1]]


@BOTH
@pytest.mark.parametrize("other", [{"max_batch_tokens": 1}, {"fast_path": False}])
def test_the_gradient_does_not_depend_on_the_passes(train, algorithm, other):
    settings = {"algorithm": algorithm, "prompts_per_step": 8, "lr": 1e-4}  # some pairs twice
    settings |= {"dpo_loss": ["sigmoid", "sft"]} if algorithm == "dpo" else {}
    whole, split = train(**settings), train(**settings, **other)
    for ours, theirs in zip(split.watch.gradients, whole.watch.gradients, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert split.watch.gradients[1].any()
    assert split.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=1e-5)


@BOTH
@pytest.mark.parametrize("swapped", [False, True])
def test_it_ranks_held_out_pairs_as_it_was_taught(train, algorithm, swapped):
    held_out = [PAIRS[0] | {"prompt": x + y} for x in "bcdg" for y in "1234"]
    data = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS]
    run = train(algorithm=algorithm, data=data if swapped else PAIRS, eval_data=held_out, steps=12)
    first, last = run.evaluations
    assert first["accuracy"] == 0.5 and first["loss"] == pytest.approx(math.log(2))
    assert last["accuracy/interval"][1] < 0.5 if swapped else last["accuracy/interval"][0] > 0.5
    assert last["pairs"] == 16


@pytest.mark.parametrize(("algorithm", "passes"), [("dpo", 3), ("reward_model", 2)])
def test_no_token_is_read_twice(train, monkeypatch, algorithm, passes):
    """The prompt is read once a pass, and by DPO's reference in the first epoch alone."""
    counts, forward = [], FastPath.forward

    def counting(path, attention, ids, *rest, **options):
        counts.append(ids.numel())
        return forward(path, attention, ids, *rest, **options)

    class Count(afterword.Callback):
        def on_start(self, run):
            monkeypatch.setattr(FastPath, "forward", counting)
            if algorithm == "reward_model":  # and it makes no logits
                monkeypatch.setattr(Head, "weight", None)

    data = [{"prompt": "abcdefgh" * 2, "chosen": "123", "rejected": "45"}]
    train(algorithm=algorithm, data=data, prompts_per_step=1, callbacks=[Count()])
    assert counts == [16 + 3 + 2 + 2 * (algorithm == "reward_model")] * passes


def test_under_lora_the_reference_is_no_second_model(train, monkeypatch):
    from afterword.methods.preferences.dpo import DPO

    learners, learn = [], DPO.learn
    monkeypatch.setattr(DPO, "learn", lambda x, *rest: learners.append(x) or learn(x, *rest))
    run = train(algorithm="dpo", lora_rank=2, steps=3)
    own = {p.data_ptr() for p in learners[0].policy.parameters()}
    copied = [n for n, p in learners[0].reference.named_parameters() if p.data_ptr() not in own]
    assert all("lora_" in name for name in copied) and run.metrics["margin"] > 0


@pytest.mark.parametrize(
    ("algorithm", "truncate", "kept"),
    [
        ("dpo", "right", [("ab", "1<eos>"), ("ab", "2<eos>"), ("a", "1ccc"), ("a", "2ccc")]),
        ("dpo", "left", [("ab", "1<eos>"), ("ab", "2<eos>"), ("def", "1<eos>"), ("def", "2<eos>")]),
        ("reward_model", "left", ["ab1<eos>", "ab2<eos>", "def1<eos>", "def2<eos>"]),
    ],
)
def test_pairs_that_a_cut_makes_equal_are_named(train, capsys, algorithm, truncate, kept):
    data = [
        {"prompt": "ab", "chosen": "1", "rejected": "2"},
        {"prompt": "abcdef", "chosen": "1", "rejected": "2"},
        {"prompt": "a", "chosen": "1cccc", "rejected": "2cccc"},
        {"prompt": "a", "chosen": "cccc1cccc", "rejected": "cccc2cccc"},
        {"prompt": "a", "chosen": "x", "rejected": "y"},  # both unknown to the tokenizer
    ]
    settings = {"max_length": 5, "truncate": truncate, "shuffle": False, "prompts_per_step": 2}
    sides, decode = (
        train(algorithm=algorithm, data=data, **settings).watch.batches[0],
        tiny.tokenizer().decode,
    )
    if algorithm == "dpo":
        assert [(decode(x.prompt_ids), decode(x.response_ids)) for x in sides] == kept
    else:
        assert [decode(read_ids(x)) for x in sides] == kept
    rows = "rows 2, 4" if truncate == "right" else "row 4" if algorithm == "dpo" else "rows 3, 4"
    err = messages(capsys)
    assert f"the sides would be equal once cut, so raise max_length ({rows})" in err
    assert "1 where the sides are equal as tokens (row 5)" in err and "were cut" in err


@pytest.mark.parametrize("family", ["qwen3", "llama3", "gemma"])
def test_dpo_trains_the_last_reply_after_the_prompt_that_sampling_gives(train, family):
    tokenizer, start = chats.tokenizer(family), [user("Hi"), reply("Hello"), user("Tea?")]
    data = [{"chosen": [*start, reply("Yes")], "rejected": [*start, reply("No")]}]
    run = train(algorithm="dpo", data=data, model=chats.model(tokenizer), tokenizer=tokenizer)
    prompt = tokenizer.apply_chat_template(start, add_generation_prompt=True, tokenize=False)
    for side, word in zip(run.watch.batches[0][:2], ("Yes", "No"), strict=True):
        assert tokenizer.decode(side.prompt_ids) == prompt and not side.is_action
        assert word in tokenizer.decode(side.response_ids)


def _case(name):
    """A reward model's data and settings."""
    if name in chats.TEMPLATES:
        tokenizer = chats.tokenizer(name, "<|eot_id|>" if name == "llama3" else "</s>")
        tokenizer.pad_token = None if name == "llama3" else "<pad>"  # so its turns end in padding
        data = [row | {"prompt": [user(row["prompt"])]} for row in PAIRS]
        data[0] |= {"prompt": [user("a"), reply("b")]}
        data[1] |= {"tools": [chats.TIDE], "chat_template_kwargs": {"date_string": "1 May"}}
        kwargs = {"chat_template_kwargs": {"enable_thinking": False}}
        return data, {"tokenizer": tokenizer, "model": chats.model(tokenizer), **kwargs}
    return PAIRS, {
        "plain": {},
        "gpt2": {"model": tiny.model("gpt2"), "tokenizer": tiny.tokenizer(add_bos=True)},
        "cut left": {"max_length": 7, "tokenizer": tiny.tokenizer(add_bos=True)},
        "cut right": {"max_length": 11, "truncate": "right"},
    }[name]


@pytest.mark.parametrize("name", ["plain", "gpt2", "cut left", "cut right", "qwen3", "llama3"])
def test_the_reward_sees_the_tokens_and_gives_the_scores_of_training(train, name):
    data, settings = _case(name)
    given = {"data": data, "eval_data": data, "shuffle": False, "prompts_per_step": 6}
    run = train(algorithm="reward_model", **given, **settings)
    reward, sides = Classifier(str(run.folder), torch.device("cpu")), run.watch.batches[0]
    texts = [(data[x.row], data[x.row]["chosen" if x.reward > 0 else "rejected"]) for x in sides]
    completions = [Completion(row, "A row", text, text, (), (), ()) for row, text in texts]
    padding = [reward.tokens.tokenizer.pad_token_id]
    for completion, side in zip(completions, sides, strict=True):
        assert reward._ids(completion) in (read_ids(side), read_ids(side) + padding)
    scores = torch.tensor(reward(RewardBatch(completions))).view(-1, 2).mean(0).tolist()
    last = run.evaluations[-1]
    assert scores == pytest.approx([last["score/chosen"], last["score/rejected"]], abs=1e-5)
    assert abs(last["margin"]) > 0.01


def test_transformers_and_peft_load_a_reward_model(train, model_folder):
    given = {"data": PAIRS[:1], "eval_data": PAIRS[:1], "algorithm": "reward_model"}
    run = train(model=model_folder, lora_rank=2, steps=3, **given)
    expected = run.evaluations[-1]["score/chosen"]
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        run.folder / "model", output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        run.folder / "adapter", num_labels=1
    )
    inputs = transformers.AutoTokenizer.from_pretrained(run.folder / "model")(
        "ab a", return_tensors="pt"
    )
    for each in (model, adapted):
        assert each(inputs["input_ids"]).logits.item() == pytest.approx(expected, abs=1e-5)
    again = train(model=str(run.folder), **given)
    assert again.evaluations[0]["score/chosen"] == pytest.approx(expected, abs=1e-5)


def test_a_reward_model_of_plain_text_warns_of_chats(train, tmp_path, capsys):
    run = train(algorithm="reward_model")
    tiny.train(tmp_path / "rl", reward=f"model:{run.folder}", chat=True, steps=1)
    assert messages(capsys).count("was trained on plain text alone, and is given chats") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dpo_loss": "hinge"}, "dpo_loss cannot be 'hinge'"),
        ({"dpo_loss_weights": [1, 2]}, "2 numbers for 1 losses"),
        ({"center_coef": 0.1}, "use --algorithm reward_model"),
        ({"max_length": 999}, "cannot be over the context"),
        ({"max_length": 2, "data": PAIRS[:1]}, "no pair to learn from"),
    ],
)
def test_bad_settings_are_refused(train, settings, message):
    with pytest.raises(UsageError, match=message):
        train(algorithm="dpo", **settings)
