"""Chats as people store them, through supervised training and prompts."""

import hashlib
import json

import chats
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
import transformers
from chats import TIDE, call, reply, result, supervised, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import afterword
from afterword import UsageError, make_experience
from afterword.chat.thinking import Thinking
from afterword.runs.migrations import accepts_digest
from afterword.settings.data import DataSettings

END = "<|im_end|>"
QWEN = chats.tokenizer("qwen2_5", END)
TWO_TURNS = [user("Quince"), reply("Medlar"), user("Damson"), reply("Sloe")]


def replies(samples):
    return [[text for _, text in sample] for sample in samples]


def parts(text):
    return [{"type": "text", "text": text}]


def prompts(train, data, tokenizer=QWEN, **settings):
    """What an online run samples from."""
    small = {"steps": 1, "group_size": 2, "max_new_tokens": 1, "prompts_per_step": 1}
    run = train(data=data, tokenizer=tokenizer, model=chats.model(tokenizer), **small | settings)
    return tokenizer.decode(run.watch.batches[0][0].prompt_ids)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_content_in_parts_is_its_text(name):
    whole, in_parts = make_experience(
        [TWO_TURNS[:2], [user(parts("Qui") + parts("nce")), reply(parts("Medlar"))]],
        [0, 1],
        chats.tokenizer(name),
    )
    assert (in_parts.ids, in_parts.actions) == (whole.ids, whole.actions)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [user([{"type": "image"}, *parts("a")])]}, "message 1 has a part .*'image'"),
        ({"prompt": [user([{"type": "input_audio", "text": None}])]}, "'input_audio'"),
        ({"prompt": [user("a")], "images": [{"bytes": b"1"}]}, "'images' is not a picture"),
        ({"prompt": "a", "image": "cats/1.JPG"}, "'image' .*1.JPG. does not exist"),
        ({"prompt": [user("a"), call("{port"), result("b")]}, "arguments of 'tide' must be"),
        ({"prompt": [user("a")], "tools": '[{"name": '}, "'tools' must be a list"),
        ({"prompt": [user("a")], "chat_template_kwargs": "on"}, "'chat_template_kwargs' must"),
        ({"prompt": "[{'role': 'user', 'content': 'Qui"}, "is cut off"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_row(train, tmp_path, row, message):
    with pytest.raises(UsageError, match=f"Row 2 .*{message}"):
        train(data=[{"prompt": "a"}, row])
    with pytest.raises(UsageError, match=f"Row 2 .*{message}"):
        supervised(tmp_path, [x | {"completion": "b"} for x in ({"prompt": "a"}, row)], QWEN)


def test_columns_that_only_look_like_media_or_messages_are_left_alone(train):
    prompt = '[{"role": "user", "content": "a"}] is which format?'
    assert prompts(train, [{"prompt": prompt, "image": "python:3.12", "images": []}]) == prompt


@pytest.mark.parametrize("tools", [[TIDE], json.dumps([TIDE])], ids=["list", "text"])
def test_tools_reach_the_template(train, tmp_path, tools):
    own = QWEN.apply_chat_template(
        [user("Quince")], tools=[TIDE], tokenize=False, add_generation_prompt=True
    )
    assert prompts(train, [{"prompt": [user("Quince")], "tools": tools}]) == own
    data = [{"messages": TWO_TURNS[:2], "tools": tools}]
    assert supervised(tmp_path / "sft", data, QWEN) == [[(own, f"Medlar{END}")]]


def test_a_template_of_only_calls_is_given_the_tools_and_one_of_only_tools_is_refused(train):
    half = chats.tokenizer("deepseekv3", END)
    prompt = prompts(train, [{"prompt": [user("Quince")], "tools": [TIDE]}], half)
    assert json.dumps(TIDE["function"]) in prompt and "<tool_call>" not in prompt
    half.chat_template = "{{ tools }}" + chats.TEMPLATES["smollm2"]
    with pytest.raises(UsageError, match="drops tool call 1 of message 2"):
        make_experience([[user("Quince"), call({"port": "Oban"})]], [0], half)


def test_arguments_as_a_string_and_from_parquet_train_the_call_as_it_was_made(tmp_path):
    moon = {"type": "function", "function": {"name": "moon", "parameters": {"type": "object"}}}
    moon["function"]["parameters"]["properties"] = {"day": {"type": "integer"}}
    made = [("tide", {"port": "Oban"}, TIDE), ("moon", {"day": 3}, moon)]
    rows, as_strings = (
        [{"messages": [user("a"), call(form(x), name)], "tools": [t]} for name, x, t in made]
        for form in (dict, json.dumps)
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "a.parquet")
    pd.read_parquet(file).to_csv(tmp_path / "a.csv", index=False)
    expected = supervised(tmp_path / "dicts", rows, QWEN, 2)
    assert '"arguments": {"port": "Oban"}}' in expected[0][0][1]
    sources = as_strings, str(file), pd.read_parquet(file), str(tmp_path / "a.csv")
    for number, data in enumerate(sources):
        found = supervised(tmp_path / str(number), data, QWEN, 2)
        assert found[0] == expected[0] and "null" not in str(found)


@pytest.mark.parametrize("name", ["qwen3", "lfm2_2_5_vl_v2", "deepseekv3_v2", "gptoss"])
def test_a_call_with_null_content_trains_as_one_with_empty_content(name):
    empty = call({"port": "Oban"})
    samples = [[user("a"), message] for message in (empty, empty | {"content": None})]
    first, second = make_experience(samples, [0, 1], tokenizer := chats.tokenizer(name))
    assert first.actions == second.actions and "Oban" in tokenizer.decode(first.actions)


def test_a_null_that_was_really_an_argument_stays():
    samples = [[user("a"), call({"port": None})], [user("a"), call({"day": 1})]]
    assert '{"port": null}' in QWEN.decode(make_experience(samples, [0, 1], QWEN)[0].actions)


@pytest.mark.parametrize(
    "arguments", [{"enable_thinking": False, "other": None}, '{"enable_thinking": false}']
)
def test_a_rows_template_arguments_apply_offline_and_online(train, tmp_path, arguments):
    qwen3, closed = chats.tokenizer("qwen3", END), "<think>\n\n</think>\n\n"
    rows = [
        {"prompt": [user("a")], "completion": "b", "chat_template_kwargs": own}
        for own in (arguments, None, float("nan"))
    ]
    ((off,), (on,), _) = supervised(tmp_path / "sft", rows, qwen3, 3)
    assert off == (on[0] + closed, f"b{END}") and on[1] == f"{closed}b{END}"
    assert prompts(train, rows, qwen3, shuffle=False) == off[0]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TWO_TURNS[:3], "completion": "Sloe"},
        {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
        {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS},
        {"prompt": TWO_TURNS[:3], "chosen": TWO_TURNS[3:], "rejected": [reply("Haw")]},
        {"prompt": "Quince", "chosen": TWO_TURNS, "rejected": [*TWO_TURNS[:3], reply("Haw")]},
        {"chosen": TWO_TURNS, "rejected": [*TWO_TURNS[:3], reply("Haw")]},
        {"messages": [user("Quince"), reply("Medlar", weight=0), *TWO_TURNS[2:]]},
    ],
)
def test_replies_in_the_prompt_or_of_no_weight_are_only_context(tmp_path, row):
    context = QWEN.apply_chat_template(
        [{"role": "system", "content": "Orchard"}, *TWO_TURNS[:3]],
        tokenize=False,
        add_generation_prompt=True,
    )
    found = supervised(tmp_path, [row], QWEN, system_prompt="Orchard")
    assert found == [[(context, f"Sloe{END}")]]


@pytest.mark.parametrize(("weight", "message"), [(0.5, "must be 0 or 1"), (0, "nothing to train")])
def test_a_weight_that_cannot_be_honoured_is_refused(weight, message):
    with pytest.raises(UsageError, match=message):
        make_experience([[user("a"), reply("b", weight=weight)]], [0], QWEN)


def test_a_prefill_is_context_and_a_cut_off_sample_gets_no_ending(tmp_path):
    rows = [
        {"prompt": [user("a"), reply("Med")], "completion": "lar"},
        {"prompt": [user("a")], "completion": "Med", "finish": "length"},
        {"prompt": [user("Quince")], "completion": TWO_TURNS[1:]},
    ]
    found = supervised(tmp_path, rows, QWEN, 3)
    assert replies(found) == [[f"lar{END}"], ["Med"], [f"Medlar{END}", f"Sloe{END}"]]
    assert "Quince" in found[2][0][0]


def test_a_reply_that_opens_a_chat_is_trained_or_else_named(tmp_path, capsys):
    data = [{"messages": [reply("Welcome"), *TWO_TURNS[:2]]}]
    assert replies(supervised(tmp_path / "a", data, QWEN)) == [[f"Welcome{END}", f"Medlar{END}"]]
    (found,) = replies(supervised(tmp_path / "b", data, chats.tokenizer("qwen3_5_nothink", END)))
    assert found == [f"Medlar{END}"] and "opens with a reply" in capsys.readouterr().err


def sentencepiece():
    """As Llama 2's: a text's first token gains a space."""
    tokens = ["<unk>", "<s>", "</s>", "▁", "\n", *"12+=a", "▁1", "▁2", "▁a", "=a"]
    merges = [("▁", "1"), ("▁", "2"), ("▁", "a"), ("=", "a")]
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(tokens)}, merges, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize("sample", [("1+1=", "2"), ("1+1=", " 2"), ("1 ", "2", "+1=", "a")])
def test_no_space_appears_between_a_prompt_and_its_output(sample):
    (found,) = make_experience([sample], [0], tokenizer := sentencepiece())
    assert tokenizer.decode(found.ids) == "".join(sample) + "</s>"


def test_no_space_appears_before_an_observation(train):
    class Adding:
        def reset(self): ...

        def step(self, action):
            return "2", 0.0, False

    tokenizer = sentencepiece()
    model = tiny.fixed_logits_model([30.0 * (x == 8) for x in range(len(tokenizer))])
    settings = {"env": Adding, "max_turns": 2, "max_new_tokens": 1, "steps": 1}
    row = train(model=model, tokenizer=tokenizer, data=["1"], **settings).watch.batches[0][0]
    assert tokenizer.decode(row.prompt_ids + row.response_ids) == "1=2="


def test_a_base_model_learns_to_end_its_turn_and_then_stops_there(tmp_path):
    base = chats.tokenizer("qwen2_5_base", "<|endoftext|>")
    ((first, _),) = supervised(
        tmp_path / "call",
        [{"messages": [user("a"), call({"p": 1}), result("b"), reply("c")]}],
        base,
    )
    assert first[1].startswith("<tool_call>") and first[1].endswith(f"</tool_call>{END}")
    supervised(tmp_path / "run", [{"messages": [user("a"), reply("c")]}], base, steps=12, lr=0.02)
    (line,) = afterword.generate(
        model=tmp_path / "run", prompt="a", chat=True, temperature=0, max_new_tokens=4
    )
    assert (line["completion"], line["finish"]) == ("c", "eos")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "run" / "model")
    assert base.convert_tokens_to_ids(END) in saved.eos_token_id


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("deepseek_r1_distill", "Muse\n</think>\n\nMedlar<"),
        ("olmo3_think", "Muse</think>Medlar</s>"),
        ("qwen3_5_think", f"Muse\n</think>\n\nMedlar{END}"),
        ("gptoss", "<|channel|>analysis<|message|>Muse<|end|><|start|>assistant<|channel|>final"),
    ],
)
def test_each_reply_is_trained_in_the_context_that_it_would_be_sampled_in(tmp_path, name, first):
    tokenizer = chats.tokenizer(name)
    messages = [user("Quince"), reply("Medlar", thinking="Muse"), *TWO_TURNS[2:]]
    (found,) = supervised(tmp_path, [{"messages": messages}], tokenizer)
    assert [context for context, _ in found] == [
        tokenizer.apply_chat_template(messages[:n], tokenize=False, add_generation_prompt=True)
        for n in (1, 3)
    ]
    assert found[0][1].startswith(first) and "Sloe" in found[1][1]


def test_a_sample_of_two_rows_has_one_return_and_trains_by_ilql(tmp_path):
    tokenizer = chats.tokenizer("qwen3_5_think", END)
    first, last, _ = make_experience([TWO_TURNS, TWO_TURNS[:2]], [1, 0], tokenizer)
    assert not any(first.rewards) and all(first.continues)
    assert last.rewards[-1] > 0 == last.continues[-1]
    run = afterword.train(
        **{"samples": [TWO_TURNS, TWO_TURNS[:2]], "rewards": [1, 0], "prompts_per_step": 2},
        **{"model": chats.model(tokenizer), "tokenizer": tokenizer, "steps": 1, "quiet": True},
        **{"out": tmp_path, "trackers": "none", "report": False},
    )
    assert run.metrics["tokens/trained"] == 2 * len(first.actions) + len(last.actions)


def test_reasoning_that_the_prompt_has_switched_off_is_left_out_with_a_warning(caplog):
    tokenizer = chats.tokenizer("qwen3_5_nothink", END)
    (found,) = make_experience([[user("a"), reply("<think>Muse</think>b")]], [0], tokenizer)
    assert tokenizer.decode(found.actions) == f"b{END}" and "is not trained" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", "<|channel>thought\nMuse\n<channel|>Sloe"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Muse<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Sloe",
        ),
    ],
)
def test_the_default_tags_find_gemmas_and_gpt_osss_thinking(name, text):
    tokenizer = chats.tokenizer(name)
    ids = torch.tensor([tokenizer.encode(text)])
    weights = afterword.thinking_weights(ids, torch.ones_like(ids), tokenizer, 0.0)
    assert tokenizer.decode(ids[weights == 0]).strip() == "Muse"
    thinking, opened = Thinking(tokenizer), text.partition("Muse")[0]
    assert thinking.answer(text, cut_off=False) == "Sloe"
    assert thinking.opening(tuple(tokenizer.encode(f"a<|end|>{opened}"))) == opened


def test_alpacas_input_is_part_of_the_prompt(train, tmp_path):
    rows = [{"instruction": "Sort", "input": text, "output": "ab"} for text in ("ba", "")]
    assert supervised(tmp_path / "a", rows, QWEN, 2) == [
        [("Sort\n\nba", f"ab{END}")],
        [("Sort", f"ab{END}")],
    ]
    named = {"prompt_column": "instruction", "chat": True}
    ((context, _),) = supervised(tmp_path / "b", rows[:1], QWEN, text_column="output", **named)[0]
    assert "user\nSort\n\nba<" in context and prompts(train, rows[:1], **named) == context


def test_sharegpts_conversations_are_messages(train, tmp_path):
    said = [
        ("human", "Quince"),
        ("function_call", '{"name": "tide", "arguments": {"port": "Oban"}}'),
        ("observation", "Noon"),
        ("gpt", "Medlar"),
    ]
    turns = [{"from": speaker, "value": text} for speaker, text in said]
    rows = [{"conversations": turns, "system": "Orchard"}]
    messages = [{"role": "system", "content": "Orchard"}, user("Quince"), call({"port": "Oban"})]
    own = [{"messages": [*messages, result("Noon"), reply("Medlar")]}]
    (found,) = supervised(tmp_path / "a", rows, QWEN)
    assert [found] == supervised(tmp_path / "b", own, QWEN)
    assert prompts(train, rows) == found[-1][0]


def test_messages_that_pandas_saved_as_text_are_messages(train, tmp_path):
    messages = [user('It\'s "nan"} {array(\n'), reply("Medlar", name=None), user("Damson")]
    pd.DataFrame({"prompt": [messages]}).to_csv(tmp_path / "a.csv", index=False)
    assert prompts(train, str(tmp_path / "a.csv")) == prompts(train, [{"prompt": messages}])


@pytest.mark.parametrize(
    ("row", "settings", "digested"),
    [
        ({"prompt": str([user("a")])}, {}, {}),
        ({"prompt": [user(parts("a"))], "tools": "tide"}, {}, {}),
        ({"prompt": json.dumps([user("a")])}, {}, {"prompt": [user("a")]}),
        (
            {"instruction": "a", "input": "b"},
            {"prompt_column": "instruction", "chat": True, "system_prompt": "c"},
            {"prompt": [{"role": "system", "content": "c"}, user("a")]},
        ),
    ],
)
def test_a_checkpoints_digest_is_of_the_cells_and_not_of_how_they_are_read(
    train, row, settings, digested
):
    run = train(data=[row], steps=1, checkpoint_every=1, **settings)
    (state,) = run.folder.glob("checkpoints/*/state.json")
    assert hashlib.sha256(json.dumps(row).encode()).hexdigest() in state.read_text()
    earlier = hashlib.sha256(json.dumps({"prompt": None} | row | digested).encode()).hexdigest()
    assert accepts_digest(earlier, 2, "data", [row], DataSettings.parse(settings))


def test_held_out_scores_are_standardised_as_trainings_are(tmp_path):
    def held_out_loss(name, scores):
        data, held_out = (
            [{"text": text, "reward": score} for text, score in zip("ab", x, strict=True)]
            for x in ([0, 1], scores)
        )
        run = afterword.train(
            **{"algorithm": "ilql", "data": data, "eval_data": held_out, "prompts_per_step": 2},
            **{"model": tiny.model(), "tokenizer": tiny.tokenizer(), "steps": 1, "quiet": True},
            **{"out": tmp_path / name, "trackers": "none", "report": False},
        )
        return run.evaluations[0]["loss/q"]

    # Both are about 100 x sqrt(2) above training's mean, at one action in two, for two heads.
    assert held_out_loss("far", [100, 101]) == pytest.approx(20_000, rel=0.05)
