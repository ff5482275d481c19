"""An export in the real Ollama reads the ids that it was trained on, and computes the same."""

import shutil
import urllib.error

import chats
import pytest
import tiny
import torch
import transformers
from ollama_exports import FAMILIES, saved_run
from ollama_server import Ollama

import afterword

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on the PATH")

SYSTEM = 'Say "{{ .Prompt }}"\nFROM elsewhere\n\t# é\\n "'
QUESTION = ' What is 1234 + 56?\n\nIt\'s <b>"naïve"</b> {{ . }}\t\n'
CHATS = [
    [chats.user(QUESTION)],
    [{"role": "system", "content": " Be brief.\n"}, chats.user("Hello")],
    [
        chats.user("One"),
        chats.reply(" The reply.\n"),
        chats.user(" "),
        chats.reply("é"),
        chats.user("3"),
    ],
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"smollm2"}))
def test_the_prompt_has_our_ids_and_the_model_our_logprobs(ollama, family, tmp_path):
    prompting = {"chat": True, "system_prompt": SYSTEM if family != "qwen2_5" else None}
    arguments = {"enable_thinking": False} if family == "qwen3" else {}
    run = saved_run(family, tmp_path, chat_template_kwargs=arguments, **prompting)
    out = afterword.export(run, out=tmp_path / "out", ollama=True)
    ollama.create(family, out)
    engine = afterword.Engine(model=run, fast_path=False, precision="fp32", device="cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    one_token = {"model": family, "options": {"num_predict": 1, "temperature": 0}}

    prompts = [x.prompt_ids for x in engine.sample(CHATS, group_size=1, max_new_tokens=1)]
    for messages, ids in zip(CHATS, prompts, strict=True):
        shown = ollama.post("chat", messages=messages, _debug_render_only=True, **one_token)
        text = shown["_debug_info"]["rendered_template"]
        assert tuple(tokenizer(text)["input_ids"]) == ids
        reply = ollama.post("chat", messages=messages, logprobs=True, top_logprobs=5, **one_token)
        assert reply["prompt_eval_count"] == len(ids)
        theirs = torch.tensor([x["logprob"] for x in reply["logprobs"][0]["top_logprobs"]])
        ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(5).values
        torch.testing.assert_close(theirs, ours, atol=0.05, rtol=0)
    # Only this route gives ids: those of the text, with no added BOS, and then the reply's.
    ours = list(prompts[0][len(tokenizer("")["input_ids"]) :])
    theirs = ollama.post("generate", prompt=QUESTION, **one_token)["context"]
    assert theirs[: len(ours)] == ours

    with pytest.raises(urllib.error.HTTPError, match="500"):
        ollama.post("chat", messages=[chats.user("a"), chats.result("b")], **one_token)


@pytest.mark.parametrize(("family", "chat"), [("smollm2", True), ("qwen2_5", False)])
def test_eval_through_ollama_gives_the_runs_own_completions(ollama, family, chat, tmp_path):
    run = saved_run(family, tmp_path, chat=chat)
    # In bfloat16, Ollama's arithmetic would decide some of this random model's near ties.
    out = afterword.export(run, out=tmp_path / "out", ollama=True, save_precision="fp32")
    ollama.create("scored", out)
    given = {"data": [f"What is {x} + 56?" for x in range(6)], "reward": tiny.noise}
    given |= {"temperature": 0, "max_new_tokens": 3}
    samples = tmp_path / "samples.jsonl"
    given |= {"against": run, "precision": "fp32", "fast_path": False, "save_samples": samples}
    scores = afterword.evaluate(url=f"{ollama.url}/v1", model="scored", **given)
    completions = [line["completion"] for line in tiny.lines(samples)]
    assert completions[:6] == completions[6:] and len(set(completions)) > 1
    assert scores["difference"] == 0 and scores["difference/prompts"] == 6
