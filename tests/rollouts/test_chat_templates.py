"""Every template that trl ships, with every kind of chat. `pytest -s` prints the counts."""

import json
import re
from collections import defaultdict

import chats
import pytest
from chats import call, reply, result, user

from afterword import UsageError
from afterword.chat.codec import Codec
from afterword.chat.context import TurnContext
from afterword.chat.messages import Chat, normalised
from afterword.chat.plain_tools import with_listed_tools, with_plain_tools
from afterword.chat.renderer import Renderer

CHATS = {
    "plain": [user("Quince"), reply("Medlar")],
    "two-turn": [
        {"role": "system", "content": "Orchard"},
        *(user("Quince"), reply("Medlar"), user("Damson"), reply("Sloe")),
    ],
    "thinking": [
        *(user("Quince"), reply("<think>\nPonder\n</think>\n\nMedlar")),
        *(user("Damson"), reply("Sloe", reasoning_content="Muse")),
    ],
    "tool-calling": [user("Quince"), call({"port": "Oban"}), result("Noon"), reply("Medlar")],
}
NEVER_TRAINED = re.compile("Orchard|Quince|Damson|Noon|Highwater")
ENDS_A_TURN = re.compile(
    r"(</s>|</assistant>|<turn\|>|<end_of_(turn|utterance)>|<.end.of.sentence.>|<\|tool_response>"
    r"|<\|(im_end|eot_id|eot|end|endoftext|return|call|user|observation|END_OF_TURN_TOKEN"
    r"|content_model_end_sampling)\|>)\Z"
)


def forms(messages):
    """The messages in each form that a template may want."""
    yield messages
    yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    yield [call(json.dumps({"port": "Oban"})) if "tool_calls" in m else m for m in messages]


def words(message):
    return "Oban" if "Oban" in str(message) else re.findall("[A-Z][a-z]+", message["content"])[-1]


def own_rendering(tokenizer, messages, wanted, tools, prompt):
    """The template's own text, or else why it has none that holds the wanted words."""
    problems = []
    for form in forms(messages):
        try:
            text = tokenizer.apply_chat_template(
                form, tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception:
            problems.append("raises")
            continue
        if not (lost := [word for word in wanted if word not in text]):
            return text, None
        problems.append(f"drops {lost[0]}")
    return None, problems[0]


def expectations(tokenizer, messages, tools):
    """Each reply's prompt and words; or what keeps the template from writing one."""
    expected = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            wanted = [words(m) for m in messages[:index]]
            prompt, problem = own_rendering(tokenizer, messages[:index], wanted, tools, True)
            _, late = own_rendering(
                tokenizer, messages[: index + 1], [words(message)], tools, False
            )
            if problem or late:
                return [], problem or late
            expected.append((prompt, words(message)))
    return expected, None


def check_a_sampled_reply_reaches_its_second_turn(renderer, name):
    chat = Chat([user("Quince"), reply("Medlar", thinking="Muse", reasoning_content="Muse")])
    ((prompt, said),) = renderer.exchanges(chat)
    ending = renderer.codec.last_token(said)
    context = TurnContext(renderer, Chat([user("Quince")]), prompt)
    text = context.after(said.removesuffix(ending), ending, "Damson").text
    stored = chat.messages[1] if "Muse" in said else reply("Medlar")
    own = renderer.prompt(Chat([user("Quince"), stored, user("Damson")]))
    # A template may keep the line breaks that followed the thinking which it drops.
    is_own = text.replace("\n", "") == own.replace("\n", "")
    assert is_own or text.startswith(prompt + said.removesuffix(ending)), name
    assert text.endswith(own[own.index("Damson") :]) and text.count("Medlar") == 1, name


def test_every_template_trains_each_reply_after_its_own_prompt():
    tokenizer, outcomes = chats.tokenizer("qwen3"), defaultdict(list)
    for name, tokenizer.chat_template in chats.TEMPLATES.items():
        renderer = Renderer(Codec(tokenizer, None))
        check_a_sampled_reply_reaches_its_second_turn(renderer, name)
        for kind, messages in CHATS.items():
            tools = [chats.TIDE] if kind == "tool-calling" else None
            chat = Chat(normalised(messages, name), {"tools": tools} if tools else {}, name)
            label, shown = kind, messages
            if tools and own_rendering(tokenizer, messages[:1], ["Highwater"], tools, True)[1]:
                drops_calls = own_rendering(tokenizer, messages[:2], ["Oban"], None, False)[1]
                write = with_plain_tools if drops_calls else with_listed_tools
                shown = write(chat.messages, tools, renderer.template._instruction_role)
                label, tools = f"{kind}, {write.__name__}", None
            expected, problem = expectations(tokenizer, shown, tools)
            outcomes[label, problem or "trained"].append(name)
            if problem:
                with pytest.raises(UsageError, match=f"{name}.* chat template(:| drops)"):
                    list(renderer.exchanges(chat))
                continue
            found = [
                ([token for part in row[:place] for token in part], tokenizer.decode(row[place]))
                for row in renderer.rows(list(renderer.exchanges(chat)))
                for place in range(1, len(row), 2)
            ]
            for (prompt, word), (ids, text) in zip(expected, found, strict=True):
                case = name, kind, text
                assert ids == tokenizer(prompt, add_special_tokens=False)["input_ids"], case
                assert text.count(word) == 1 and not NEVER_TRAINED.search(text), case
                assert ENDS_A_TURN.search(text), case
                if prompt.rstrip().endswith("<think>"):
                    assert text.count("</think>") == 1 and "<think>" not in text, case
                    assert kind != "thinking" or re.match("Ponder|Muse", text.lstrip()), case
    for (kind, outcome), names in sorted(outcomes.items()):
        print(kind, outcome, len(names), "" if outcome == "trained" else " ".join(names))
    assert len(outcomes["plain", "trained"]) == len(chats.TEMPLATES) > 90
    refused = [x for (kind, end), x in outcomes.items() if "tool" in kind and end != "trained"]
    assert all(name.startswith("lfm2") for names in refused for name in names)  # they drop calls
    assert "deepseek_r1_distill_training" in outcomes["tool-calling, with_plain_tools", "trained"]
