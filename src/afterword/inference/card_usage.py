"""Write the example in a model's card, which runs the exported model as it was trained."""

import json
from pathlib import Path

from afterword._support.json_types import JsonObject
from afterword.methods.memory import networks
from afterword.methods.offline import q_heads
from afterword.runs.stored_models import StoredModel

# What a base model's generation config may switch on, with the value that switches it off.
_NEUTRAL = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "min_length": 0,
    "min_new_tokens": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
}


def needs_afterword(stored: StoredModel, files: Path) -> str | None:
    """Say what of an export transformers would leave out, if anything."""
    if (files / networks.FILE_NAME).exists():
        return "It answers through its memory, and transformers would run the model without it."
    if (files / q_heads.FILE_NAME).exists():
        return "Its Q heads guide its decoding, and transformers would run the model without them."
    if (files / "adapter_config.json").exists() and stored.frozen_precision == "nf4":
        return "It was trained on a 4-bit form of its base, and peft would load the original."
    return None


def usage(stored: StoredModel, files: Path, is_reward_model: bool) -> str:
    """Write the card's last section, for the model that is exported to `files`."""
    reason = needs_afterword(stored, files)
    if is_reward_model:
        lines = [*_pipeline(files, True), 'run("a prompt and its reply", function_to_apply="none")']
    elif (files / networks.FILE_NAME).exists():
        lines = ["import afterword", "", "model = afterword.MemoryModel(FOLDER)"]
        lines += ['answer, state = model.reply("...", model.reset())']
    elif reason:
        lines = ["import afterword", "", "model = afterword.load(FOLDER)"]
        lines += [f'model.generate("...", {_keywords(_sampling(stored))})']
    else:
        lines = [*_pipeline(files, False), *_generation(stored, files)]
    code = "\n".join(["```python", *lines, "```"])
    return f"{reason}\n\n{code}" if reason else code


def _pipeline(files: Path, is_reward_model: bool) -> list[str]:
    task = "text-classification" if is_reward_model else "text-generation"
    if not (files / "adapter_config.json").exists():
        return ["from transformers import pipeline", "", f'run = pipeline("{task}", FOLDER)']
    # peft's own loader takes the base at the commit that the adapter names.
    kind = "AutoPeftModelFor" + ("SequenceClassification" if is_reward_model else "CausalLM")
    return [
        f"from peft import {kind}",
        "from transformers import pipeline",
        "",
        f"model = {kind}.from_pretrained(FOLDER{', num_labels=1' * is_reward_model})",
        f'run = pipeline("{task}", model, tokenizer=FOLDER)',
    ]


def _generation(stored: StoredModel, files: Path) -> list[str]:
    prompting = stored.prompting or {}
    prompt: object = "..."
    if prompting.get("chat"):
        system = prompting.get("system_prompt")
        prompt = [{"role": "system", "content": system}] if system else []
        prompt.append({"role": "user", "content": "..."})
    if not stored.is_ours:
        return [f"run({_literal(prompt)})"]
    file = files / "generation_config.json"
    inherited = json.loads(file.read_bytes()) if file.exists() else {}
    options = {"do_sample": True, **_sampling(stored), "top_k": 0, "top_p": 1.0}
    options |= {
        name: off for name, off in _NEUTRAL.items() if inherited.get(name) not in (None, off)
    }
    arguments = [_literal(prompt), *(_keywords({name: x}) for name, x in options.items())]
    if prompting.get("chat") and "chat_template_kwargs" in prompting:
        arguments.append(_keywords({"tokenizer_encode_kwargs": prompting["chat_template_kwargs"]}))
    if "stop" in prompting:
        arguments += [_keywords({"stop_strings": prompting["stop"]}), "tokenizer=run.tokenizer"]
    return [
        "# Prompted and sampled as in training.",
        "run(",
        *(f"    {x}," for x in arguments),
        ")",
    ]


def _sampling(stored: StoredModel) -> JsonObject:
    return {
        "temperature": float(stored.settings.get("temperature", 1.0)),
        "max_new_tokens": int(stored.settings.get("max_new_tokens", 256)),
    }


def _keywords(values: JsonObject) -> str:
    return ", ".join(f"{name}={_literal(value)}" for name, value in values.items())


def _literal(value: object) -> str:
    """Write a value as one line of Python, in which no text can end the block of code."""
    return repr(value).replace("`", r"\x60")
