"""A tiny model of each family that afterword supports."""

import json

import tiny
import torch
import transformers

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1} | _EXPERTS
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8, "num_key_value_heads": 4}
_QWEN3_5 = tiny.HYBRIDS["qwen3_5_text"]
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
_PER_LAYER = {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 16}
_TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_GEMMA4 = _PER_LAYER | _TWO_KINDS | {"global_head_dim": 8}
_LLAMA4 = {"num_local_experts": 2, "intermediate_size_mlp": 48}
_DENSE = "llama qwen2 qwen3 mistral ministral phi3 olmo2 olmo3 smollm3 granite glm4 gemma2"

TEXT = {
    **{kind: {} for kind in _DENSE.split()},
    "gemma3_text": {},
    "gemma4_text": _GEMMA4,
    "gemma3n_text": _PER_LAYER
    | _TWO_KINDS
    | {"num_kv_shared_layers": 0, "laurel_rank": 16, "activation_sparsity_pattern": [0.0, 0.0]},
    "qwen3_moe": {"num_experts": 4} | _EXPERTS,
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": _ROUTED
    | _LATENT
    | {"first_k_dense_replace": 1, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    "glm4_moe": _ROUTED,
    **tiny.HYBRIDS,
    "qwen3_next": _QWEN3_5 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 32},
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": 3}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1}
    | {"chunk_size": 8, "moe_shared_expert_intermediate_size": 16},
}

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
_VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 3, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 32, "patch_size": 4, "num_position_embeddings": 16}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_PROJECTOR = ("vision_output_dim", "projector_input_dim", "projector_output_dim")
WITH_TOWERS = {
    "qwen3_5": (_QWEN3_5, _QWEN_VISION),
    "qwen3_vl": ({"rope_parameters": _ROPE}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "llama4": (_LLAMA4, _VISION | dict.fromkeys(_PROJECTOR, 32)),
    "gemma3": ({}, _VISION),
    "gemma4": (_GEMMA4, _VISION | {"head_dim": 16, "position_embedding_size": 16}),
    "mistral3": ({"model_type": "mistral"}, _VISION | {"head_dim": 16}),
}
ALL = [*TEXT, *WITH_TOWERS]


def model(kind):
    if kind in TEXT:
        return tiny.model(kind, **TEXT[kind])
    text, vision = WITH_TOWERS[kind]
    tokens = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "eos_token_id": 2}
    text = tiny._LLAMA_LIKE | tokens | {"initializer_range": 0.2} | text
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(vision))
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def saved(kind, folder, dtype=torch.float32):
    """Write the family's model as a user would download it, and return the folder's name."""
    model(kind).to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if kind in WITH_TOWERS:
        (folder / "processor_config.json").write_text(json.dumps({"processor_class": kind}))
    return str(folder)


def reopened(kind, folder):
    """Load a folder with plain transformers, which must find every weight and no other."""
    auto = "AutoModelForCausalLM" if kind in TEXT else "AutoModelForImageTextToText"
    result, found = getattr(transformers, auto).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    if kind == "gemma2":
        result.set_attn_implementation("eager")
    return result
