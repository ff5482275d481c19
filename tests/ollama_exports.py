"""Tiny runs with the tokenizers and the templates of families that Ollama imports."""

import re

import chats
import tiny
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
_SPLIT += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
_LLAMA_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
# By template: the type of model, and the token that ends a turn.
FAMILIES = {
    "llama3_1": ("llama", "<|eot_id|>"),
    "qwen2_5": ("qwen2", "<|im_end|>"),
    "qwen3": ("qwen2", "<|im_end|>"),
    "gemma3": ("llama", "<end_of_turn>"),
    "phi4": ("qwen2", "<|im_end|>"),
    "smollm2": ("llama", "<|im_end|>"),
}


def tokenizer(family):
    """A byte-level BPE, with merges that a wrong way of splitting words would use wrongly."""
    kind, template = FAMILIES[family][0], chats.TEMPLATES[family]
    core = Tokenizer(models.BPE())
    split = Regex(_SPLIT.replace("DIGITS", r"\p{N}{1,3}" if kind == "llama" else r"\p{N}"))
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(split, "isolated"), bytewise]
    )
    if family == "smollm2":  # a way of splitting that Ollama does not know
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    core.decoder = decoders.ByteLevel()
    markers = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template)) - {"<|endoftext|>"})
    special = ["<pad>", "<s>", "<|endoftext|>", *markers]
    options = {"initial_alphabet": bytewise.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=384, special_tokens=special, **options)
    core.train_from_iterator(["What is 1234 + 56?\n\nIt's <b>The reply.\n" * 99, template], trainer)
    if kind == "llama":
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **tokens
    )


def saved_run(family, folder, config=None, **settings):
    kind, own = FAMILIES[family][0], tokenizer(family)
    rope = _LLAMA_ROPE if kind == "llama" else {"rope_type": "default", "rope_theta": 1e6}
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 64}
    model = chats.model(own, kind=kind, **sizes | {"rope_parameters": rope} | (config or {}))
    # So that it writes whole characters: Ollama holds back a part of one.
    is_text = [own.decode([token]).isalpha() for token in range(len(own))]
    model.lm_head.weight.data[[not x for x in is_text]] = 0
    for part in (model.bfloat16(), own):
        part.save_pretrained(folder / "base")
    given = {"steps": 1, "lr": 1e-9, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2}
    return tiny.train(
        folder / "run", model=folder / "base", fast_path=False, **given | settings
    ).folder
