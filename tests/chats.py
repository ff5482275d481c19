"""The chat templates that trl ships, a tokenizer for them, and messages to give them."""

import functools
import importlib.util
import re
from pathlib import Path

import tiny
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import afterword

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_MARKERS = re.compile(rf"<[|{_BAR}][^\s<>'\"{{}}]+>|<\w+\|>|<\w+_of_\w+>|</?(?:think|assistant)>")

TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Highwater times.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A harbour."}},
            "required": ["port"],
        },
    },
}


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, name="tide"):
    function = {"name": name, "arguments": arguments}
    return reply("", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}])


def result(content):
    return {"role": "tool", "tool_call_id": "abcdefghi", "name": "tide", "content": content}


@functools.cache
def _core():
    """One token for each byte, and for each marker of any template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<pad>", "<s>", "</s>", *alphabet]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({x for t in TEMPLATES.values() for x in _MARKERS.findall(t)}))
    return core


def tokenizer(name, eos="</s>"):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_core(),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token=eos,
        chat_template=TEMPLATES[name],
    )


def model(tokenizer, **options):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    return tiny.model(**sizes | {"eos_token_id": tokenizer.eos_token_id} | options)


def trained(rows, tokenizer):
    """Each trained stretch of text, after all the text before it in its row."""
    pairs = []
    for prompt_ids, response_ids, flags in rows:
        ids, flags = prompt_ids + response_ids, [False] * len(prompt_ids) + [*flags, False]
        edges = [place for place in range(1, len(flags)) if flags[place] != flags[place - 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            pairs.append((tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])))
    return pairs


def supervised(out, data, tokenizer, samples=1, **settings):
    """What a supervised run trains on, for each of its first samples."""
    watch = tiny.Watch()
    afterword.train(
        algorithm="sft",
        data=data,
        tokenizer=tokenizer,
        out=out,
        callbacks=[watch],
        prompts_per_step=samples,
        **{"model": model(tokenizer), "steps": 1, "shuffle": False, "checkpoint_every": 0}
        | {"device": "cpu", "precision": "fp32", "trackers": "none", "quiet": True, "report": False}
        | settings,
    )
    return [trained(sample.rows, tokenizer) for sample in watch.batches[0]]
