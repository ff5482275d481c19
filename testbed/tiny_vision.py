"""Tiny vision-language models, each with its family's own processor, and pictures for them."""

import io
import sys

import numpy as np
import tiny
import torch
import transformers
from PIL import Image

# As in most real templates, content is text or parts, and a picture is the processor's placeholder.
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for x in m.content %}{% if x.type == 'image' %}PICTURE{% else %}{{ x.text }}"
    "{% endif %}{% endfor %}{% endif %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 2, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "patch_size": 4, "initializer_range": 0.2}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [2, 1, 1]}}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
_IDEFICS = ("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>")
_ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_HYBRID = tiny.HYBRIDS["qwen3_5_text"] | {"head_dim": 32}

# Each family's named tokens, what its template writes for a picture, and its two configs.
_FAMILIES = {
    "idefics3": ({}, "<image>", {"model_type": "llama"}, _TOWER),
    "llava": ({"image_token": "<image>"}, "<image>\n", {}, _TOWER),
    "qwen2_5_vl": (_QWEN_TOKENS, _QWEN_PICTURE, _ROPE, _QWEN_TOWER | {"window_size": 16}),
    "qwen3_vl": (
        _QWEN_TOKENS,
        _QWEN_PICTURE,
        _ROPE,
        _QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (_QWEN_TOKENS, _QWEN_PICTURE, _ROPE | _HYBRID, _QWEN3_TOWER),
    "gemma3": (_GEMMA_TOKENS, "<boi>", {}, _TOWER),
}
FAMILIES = list(_FAMILIES)


class _WithoutVideo:
    """Qwen's processors, less the part for video, which needs torchvision."""

    def __init_subclass__(cls):
        setattr(sys.modules["transformers"], cls.__name__, cls)  # where AutoProcessor looks

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]

    def __init__(self, image_processor, tokenizer, chat_template=None):
        for name in (*_QWEN_TOKENS, *(f"{name}_id" for name in _QWEN_TOKENS)):
            setattr(self, name, getattr(tokenizer, name))
        transformers.ProcessorMixin.__init__(
            self, image_processor, tokenizer, chat_template=chat_template
        )


class QwenWithoutVideo(_WithoutVideo, transformers.Qwen2_5_VLProcessor):
    pass


class Qwen3WithoutVideo(_WithoutVideo, transformers.Qwen3VLProcessor):
    pass


def processor(kind):
    named, picture, *_ = _FAMILIES[kind]
    tokenizer = tiny.tokenizer(template=_TEMPLATE.replace("PICTURE", picture))
    tokens = [*_IDEFICS, *_ROWS] if kind == "idefics3" else list(named.values())
    tokenizer.backend_tokenizer.add_special_tokens(tokens)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        extra_special_tokens=named,
        chat_template=tokenizer.chat_template,
    )
    parts = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    square = {"height": 16, "width": 16}
    if kind == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        images = transformers.Idefics3ImageProcessorPil(**sizes)
        return transformers.Idefics3Processor(images, image_seq_len=4, **parts)
    if kind == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
        strategy = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(images, patch_size=4, **strategy, **parts)
    if kind == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size=square)
        return transformers.Gemma3Processor(images, image_seq_length=4, **parts)
    size = {"shortest_edge": 64, "longest_edge": 1024}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    return (QwenWithoutVideo if kind == "qwen2_5_vl" else Qwen3WithoutVideo)(images, **parts)


def model(kind, tokenizer=None):
    tokenizer = tokenizer or processor(kind).tokenizer
    named, _, text, vision = _FAMILIES[kind]
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text = tiny._LLAMA_LIKE | tokens | {"initializer_range": 0.2} | text
    named = named or {"image_token": "<image>"}
    own = {f"{name}_id": tokenizer.convert_tokens_to_ids(x) for name, x in named.items()}
    own |= {"idefics3": {"pad_token_id": 0}, "gemma3": {"mm_tokens_per_image": 4}}.get(kind, {})
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(vision), **own
    )
    torch.manual_seed(0)
    made = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in made.parameters():
        if weight.ndim == 2 and not weight.any():  # Gemma's projection starts at 0
            weight.data.normal_(std=0.2)
    return made


def saved(kind, folder):
    own = processor(kind)
    model(kind, own.tokenizer).save_pretrained(folder)
    own.save_pretrained(folder)
    return str(folder)


def picture(seed, width=24, height=16):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def asked(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def own_logprobs(model, processor, messages, response_ids):
    """Score a reply with nothing but transformers."""
    parts = [x for message in messages for x in message["content"] if isinstance(x, dict)]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))
    prompt, response = inputs.pop("input_ids"), torch.tensor([response_ids])
    del inputs["attention_mask"]
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], 0 * response], 1)
    logits = model(input_ids=torch.cat([prompt, response], 1), use_cache=False, **inputs).logits
    logprobs = logits[0, prompt.shape[1] - 1 : -1, : len(processor.tokenizer)].log_softmax(-1)
    return prompt[0].tolist(), logprobs.gather(1, response.T)[:, 0]
