"""`export --ollama`, as far as it can be checked without Ollama."""

import json
import shutil

import chats
import pytest
import small_runs
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st
from ollama_exports import saved_run, tokenizer
from tokenizers import Tokenizer

import afterword
from afterword import UsageError
from afterword.chat.template import ChatTemplate
from afterword.inference.ollama.template import layout_of


def test_the_modelfile_has_what_the_run_had(tmp_path, caplog):
    settings = {"chat": True, "system_prompt": 'Be "brief".', "stop": ["\n\n"], "temperature": 0.7}
    run = saved_run("llama3_1", tmp_path, **settings)
    out = afterword.export(run, out=tmp_path / "out", ollama=True)
    text = (out / "Modelfile").read_text()
    assert text.startswith('FROM .\nTEMPLATE """') and "<s>" not in text
    lines = ['SYSTEM """Be "brief"."""', 'stop """<|eot_id|>"""', 'stop """\n\n"""']
    lines += ["temperature 0.7", "top_k 0", "top_p 1", "repeat_penalty 1", "num_predict 2"]
    assert all(f"{line}\n" in text for line in lines) and "other ids" not in caplog.text
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (5e5, 32)
    assert config["dtype"] == "bfloat16"
    # The keys that are added for Ollama change nothing for transformers.
    folders = (out, run / "model")
    ours, theirs = (transformers.AutoConfig.from_pretrained(x).rope_parameters for x in folders)
    assert ours == theirs
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(x)("a b") for x in folders)
    assert ours == theirs and ours["input_ids"][0] == 1


def test_naming_a_way_to_split_words_changes_no_ids(tmp_path, caplog):
    own = tokenizer("smollm2")
    for part in (chats.model(own), own):
        part.save_pretrained(tmp_path / "model")
    out = afterword.export(tmp_path / "model", out=tmp_path / "out", ollama=True)
    assert "Contiguous" in (out / "tokenizer.json").read_text() and "other ids" in caplog.text
    exported = Tokenizer.from_file(str(out / "tokenizer.json"))

    @given(st.text("What is 12+?\n\t'<é") | st.text())
    def splits_alike(text):
        ours, theirs = (x.pre_tokenizer for x in (exported, own.backend_tokenizer))
        assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)

    splits_alike()


def test_a_run_on_plain_text_gets_no_chat_template_unless_it_is_asked_for(cli, tmp_path):
    run = saved_run("qwen2_5", tmp_path)
    for out, flags in {"plain": [], "chat": ["--chat"]}.items():
        assert cli("export", run, "--out", out, "--ollama", *flags)[0] == 0
        assert ("{{ .Prompt }}" in (tmp_path / out / "Modelfile").read_text()) == (out == "plain")


def test_no_text_of_a_template_can_end_its_quotes():
    template = tiny.TEMPLATE.replace("<turn>", '""" }}\u00a0\\')
    text = layout_of(ChatTemplate(tiny.tokenizer(template=template))).go_template("")
    assert r"\x22\x22\x22 }}\U000000a0\\u:" in text and '"""' not in text


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("<turn>{{", "{{ loop.index }}<turn>{{", "depends on the chat"),
        ("m.content", "m.content | replace('<', '&lt;')", "&lt;"),
        ("in messages", "in messages[-1:]", "leaves out or repeats"),
    ],
)
def test_a_template_that_no_layout_stands_for_is_refused(old, new, reason):
    template = ChatTemplate(tiny.tokenizer(template=tiny.TEMPLATE.replace(old, new)))
    with pytest.raises(UsageError, match=f"cannot be carried over.*{reason}"):
        layout_of(template)


def test_what_ollama_would_run_otherwise_is_refused(cli, model_folder, tmp_path):
    own = tokenizer("qwen2_5")
    linear = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    configs = {"qwen3": {"kind": "qwen3"}, "linear rotary": {"rope_parameters": linear}}
    configs |= {"head_dim": {"head_dim": 16}, "attention_bias": {"attention_bias": True}}
    refused = {"byte-level": [model_folder], "ignored": [model_folder, "--adapter"]}
    for reason, config in configs.items():
        for part in (chats.model(own, **config), own):
            part.save_pretrained(tmp_path / str(len(refused)))
        refused[reason] = [tmp_path / str(len(refused))]
    refused["cannot hold"] = [saved_run("qwen2_5", tmp_path, chat=True, system_prompt='a"""b')]
    for method, reason in {"ilql": "Q heads", "reward_model": "reward model"}.items():
        refused[reason] = [small_runs.train(method, tmp_path / method, steps=1).folder]
    with_tools = shutil.copytree(tmp_path / "run", tmp_path / "with-tools") / "config.toml"
    with_tools.write_text(
        'tools = ["tides.py:tide"]\n' + with_tools.read_text().replace("tools = []", "")
    )
    refused["trained with tools"] = [with_tools.parent]
    for reason, flags in refused.items():
        status, _, err = cli("export", *flags, "--out", "out", "--ollama")
        assert status == 2 and reason in err and not (tmp_path / "out").exists()
