"""Tiny models and tokenizers, and short runs on them."""

import json
import os
import zlib
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import afterword
from afterword.trajectory import Trajectory

DEVICE = os.environ.get("AFTERWORD_TEST_DEVICE", "cpu")  # of every short run
FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
LETTERS = "abcdefgh 0123456789?:\n"
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% if think %}<think>\n{% endif %}{% endif %}"
)
PROMPTS = ["ab", "cab d", "hd", "abc 12", "e", "fg fg"]
EPISODES = [
    {
        "query": prompt,
        "answer": "a",
        "interactions": [{"query": f"{n}?", "answer": prompt[n:] + "h"} for n in range(1 + i % 3)],
    }
    for i, prompt in enumerate(PROMPTS[:5])
]

_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
_GPT_LIKE = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
_LINEAR_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LINEAR_WIDTHS = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
HYBRIDS = {
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}
    | _LINEAR_HEADS
    | _LINEAR_WIDTHS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 5},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 0} | _MAMBA,
}


def tokenizer(letters=LETTERS, add_bos=False, template=TEMPLATE):
    """One token per character. pad is 0, BOS 1 and EOS 2."""
    special = ["<pad>", "<bos>", "<eos>", "<unk>", "<turn>", "<think>", "</think>"]
    vocabulary = {token: index for index, token in enumerate([*special, *letters])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(special)
    if add_bos:
        core.post_processor = processors.TemplateProcessing(
            "<bos> $A", special_tokens=[("<bos>", 1)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        unk_token="<unk>",
        chat_template=template,
    )


VOCABULARY = len(tokenizer())


def model(kind="llama", seed=0, **options):
    sizes = _GPT_LIKE if kind in ("gpt2", "gptj") else _LLAMA_LIKE
    # Large weights, so that attention is sharp and a wrong mask shows.
    defaults = {"vocab_size": VOCABULARY, "initializer_range": 0.2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | defaults | tokens | options)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def perturbed(kind, **options):
    """A model whose norms and biases are not 1 and 0, as those hide mistakes."""
    result = model(kind, **options)
    for part, weight in result.named_parameters():
        if "norm" in part or "bias" in part:
            weight.data += 0.2 * torch.randn_like(weight)
    return result


def with_large_biases():
    """Qwen2.5's queries and keys have biases of up to 60 and 150, on slowly rotating channels."""
    result = model(
        "qwen2", head_dim=32, rope_parameters={"rope_type": "default", "rope_theta": 1e6}
    )
    for layer in result.model.layers:
        for projection, size in ((layer.self_attn.q_proj, 60), (layer.self_attn.k_proj, 150)):
            projection.bias.data.view(-1, 32)[:, [15, 31]] = size
    return result


def fixed_logits_model(logits, kind="gpt2", **options):
    """A model whose head gives `logits` at every position."""
    result = model(kind, vocab_size=len(logits), tie_word_embeddings=False, **options)
    result.lm_head = torch.nn.Linear(32, len(logits))
    with torch.no_grad():
        result.lm_head.weight.zero_()
        result.lm_head.bias.copy_(torch.tensor(logits))
    return result


def ragged_rows(seed=0, temperature=0.7):
    """A shared prefix, shared prompts, a lone prompt, one-token responses and holes."""
    generator = torch.Generator().manual_seed(seed)

    def ids(length):
        return tuple(torch.randint(VOCABULARY, (length,), generator=generator).tolist())

    prefix = ids(9)
    shapes = [
        (prefix + ids(3), [1, 7, 4]),
        (prefix, [2, 5]),
        (prefix + ids(11), [6]),
        (prefix + ids(1), [30, 130]),
    ]
    rows = [
        Trajectory(prompt_ids=prompt, response_ids=ids(length), temperature=temperature)
        for prompt, lengths in shapes
        for length in lengths
    ]
    rows[1].is_action = (True, True, False, False, True, False, True)
    return rows


def noise(completions):
    """A reward that seldom ties."""
    return [zlib.crc32(str(text).encode()) / 2**32 for text in completions]


def share_of_a(completions):
    return [text.count("a") / 6 for text in completions]


class Watch(afterword.Callback):
    def __init__(self):
        self.batches, self.gradients = [], []

    def on_batch(self, run, trajectories):
        self.batches.append(list(trajectories))

    def on_gradient(self, run):
        self.gradients.append(flat_gradient(run.model))


def flat_gradient(module):
    gradients = [p.grad.flatten() for p in module.parameters() if p.grad is not None]
    return torch.cat(gradients or [torch.zeros(0)]).cpu()


def relative_gap(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def train(out, **settings):
    """A short run, with what it sampled and its gradients as `run.watch`."""
    watch = Watch()
    defaults = {
        "data": PROMPTS,
        "reward": noise,
        "steps": 2,
        "prompts_per_step": 3,
        "group_size": 4,
        "max_new_tokens": 6,
        "lr": 1e-3,
        "precision": "fp32",
        "device": DEVICE,
        "trackers": "none",
        "checkpoint_every": 0,
        "quiet": True,
        "report": False,
    }
    if not isinstance(settings.get("model"), str | Path):
        defaults |= {"tokenizer": tokenizer(), "model": None if "model" in settings else model()}
    settings["callbacks"] = [watch, *settings.get("callbacks", [])]
    run = afterword.train(out=out, **defaults | settings)
    run.watch = watch
    return run


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
