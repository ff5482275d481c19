"""Make an export's files say what Ollama's importer reads, and refuse what it would misread.

The importer takes a default for any key that it does not find, and reports nothing.
"""

import json
import logging
import re
from pathlib import Path

from afterword._support.json_types import JsonObject
from afterword.errors import UsageError
from afterword.model.border import Config, Tokenizer

log = logging.getLogger(__name__)

# The types of model that it is tested to import faithfully, with their kinds of rotary embedding.
_ROPE_TYPES = {"llama": ("default", "llama3"), "qwen2": ("default",)}
# Qwen2's and Llama 3's ways to split text into words, which it knows by their patterns.
_QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPLIT = _QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_CURE = "Leave out --ollama, and convert the export to GGUF with llama.cpp."


def check_importable(config: Config, tokenizer: Tokenizer) -> None:
    """Refuse a model that the importer would not read as it is."""
    if config.model_type not in _ROPE_TYPES:
        raise UsageError(
            f"--ollama takes models of the types {' and '.join(_ROPE_TYPES)}, and this one is "
            f"{config.model_type}: Ollama's importer refuses or may misread it. {_CURE}"
        )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    form = json.loads(backend.to_str()) if backend else {"model": {}}
    steps = _pre_tokenizers(form)
    is_bytewise = any(step.get("type") == "ByteLevel" for step in steps)
    rope, width = config.rope_parameters["rope_type"], config.hidden_size
    head_width = getattr(config, "head_dim", None) or width // config.num_attention_heads
    misread = {
        f"{rope} rotary embedding": rope not in _ROPE_TYPES[config.model_type],
        "head_dim": head_width * config.num_attention_heads != width,
        "attention_bias": getattr(config, "attention_bias", False),
        "sliding window": getattr(config, "use_sliding_window", False),
        "hidden_act": config.hidden_act != "silu",
        "tokenizer, which is not a byte-level BPE": form["model"].get("type") != "BPE"
        or not is_bytewise,
    }
    for part in filter(misread.get, misread):
        raise UsageError(f"Ollama's importer would misread this model's {part}. {_CURE}")
    if _patterns(steps) not in (_QWEN2_SPLIT, _LLAMA3_SPLIT):
        log.warning(
            "Ollama's importer does not know how this tokenizer splits text into words, so some "
            "prompts get other ids there. Measure what that costs with `afterword eval --url`."
        )


def add_importers_keys(folder: Path, adds_bos: bool) -> None:
    """Repeat, under the names that the importer reads, what transformers now stores elsewhere."""
    rope = json.loads((folder / "config.json").read_bytes())["rope_parameters"]
    scaling = {} if rope["rope_type"] == "default" else {"rope_scaling": rope}
    _add_keys(folder / "config.json", {"rope_theta": rope["rope_theta"], **scaling})
    _add_keys(folder / "tokenizer_config.json", {"add_bos_token": adds_bos})
    _name_nearest_split(folder / "tokenizer.json")


def _name_nearest_split(file: Path) -> None:
    """Have the importer split words as Qwen2 does, for a tokenizer such as SmolLM2's.

    Given no pattern, it parts each punctuation mark from the space before it, which changes most
    prompts' ids. Qwen2's pattern differs from GPT-2's mainly at line breaks and in numbers.
    """
    form = json.loads(file.read_bytes())
    steps = _pre_tokenizers(form)
    joins_digits = any(re.fullmatch("[0-9]{2}", token) for token in form["model"]["vocab"])
    if _patterns(steps) or joins_digits:
        return
    # This splits nothing: the pattern covers any text, and `Contiguous` joins its matches.
    idle = {"type": "Split", "pattern": {"Regex": _QWEN2_SPLIT}, "behavior": "Contiguous"}
    steps = [idle | {"invert": False}, *steps]
    _add_keys(file, {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})


def _patterns(steps: list[JsonObject]) -> str:
    return "".join(step.get("pattern", {}).get("Regex", "") for step in steps)


def _pre_tokenizers(form: JsonObject) -> list[JsonObject]:
    own = form.get("pre_tokenizer") or {}
    return own.get("pretokenizers", [own])


def _add_keys(file: Path, keys: JsonObject) -> None:
    text = json.dumps(json.loads(file.read_bytes()) | keys, indent=2, ensure_ascii=False)
    file.write_text(text + "\n", encoding="utf-8")
