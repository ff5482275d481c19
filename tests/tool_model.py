"""A tiny model, with Qwen2.5's chat template, that calls a tool and then repeats its result."""

import random

import chats
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

COLOURS = ["red", "green", "blue", "pink"]
STEPS = 200
QUESTION = "What colour is in locker 7?"
ROWS = [{"prompt": QUESTION, "colour": colour} for colour in COLOURS]
PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}}
LOCKER = {"name": "locker", "description": "Open a locker.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": LOCKER}]
# No template or client writes it like this, so rendering the history again would change its ids.
CALL = '<tool_call>\n{"name": "locker", "arguments": {"number":7}}\n</tool_call>'


def _tools(rng):
    """Each framework adds keys of its own to a schema, in an order of its own."""
    extras = {"title": "locker_args", "additionalProperties": False, "required": ["number"]}
    extras["properties"] = {"number": {"title": "Number", "type": "integer"}}
    items = list((PARAMETERS | dict(rng.sample(list(extras.items()), rng.randint(0, 4)))).items())
    rng.shuffle(items)
    return [{"type": "function", "function": LOCKER | {"parameters": dict(items)}}]


def _segments(tokenizer, rng):
    """A chat's text: read, trained, read, trained."""
    prompt = tokenizer.apply_chat_template(
        [chats.user(QUESTION)], _tools(rng), tokenize=False, add_generation_prompt=True
    )
    colour = rng.choice(COLOURS)
    result = f"\n<|im_start|>user\n<tool_response>\n{colour}\n</tool_response><|im_end|>\n"
    return prompt, f"{CALL}<|im_end|>", f"{result}<|im_start|>assistant\n", f"{colour}<|im_end|>"


def _tokenizer(rng):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [text for _ in range(40) for text in _segments(chats.tokenizer("qwen2_5"), rng)]
    core.train_from_iterator(texts, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<|im_end|>",
        chat_template=chats.TEMPLATES["qwen2_5"],
    )


def _trained():
    rng = random.Random(0)
    tokenizer = _tokenizer(rng)
    model = chats.model(tokenizer, initializer_range=0.05)
    colours = torch.tensor(tokenizer.convert_tokens_to_ids(COLOURS))
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    for step in range(STEPS):
        prompt, *rest = tokenizer(list(_segments(tokenizer, rng)))["input_ids"]
        # It finds the result sooner in short chats, so the tools come in late.
        parts = [prompt if step > 0.6 * STEPS else prompt[-rng.randint(4, 9) :], *rest]
        ids = [token for part in parts for token in part]
        labels = [x if place % 2 else -100 for place, part in enumerate(parts) for x in part]
        ids, labels = (torch.tensor([x] * len(COLOURS)) for x in (ids, labels))
        ids[ids == ids[0, -2]] = colours.repeat_interleave(2)
        labels[:, -2] = colours
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / STEPS)
        optimizer.step()
        optimizer.zero_grad()
    return model, tokenizer


def saved(folder):
    for part in _trained():
        part.save_pretrained(folder)
    return str(folder)
