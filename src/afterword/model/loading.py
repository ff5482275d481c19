"""Load a policy from a name, a folder or a live model, onto the right device."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from afterword._support.generators import kept_generators
from afterword._support.pretrained import from_pretrained
from afterword.errors import UsageError, suggestion
from afterword.model.backends.choose import choose_device, choose_precision
from afterword.model.policy import Policy
from afterword.runs.folder import RunFolder
from afterword.settings.model import ModelSettings

log = logging.getLogger(__name__)


def load_tokenizer(settings: ModelSettings) -> Any:
    source = settings.tokenizer or settings.model
    if isinstance(source, torch.nn.Module):
        source = getattr(source, "name_or_path", "")
        if not source:
            raise UsageError("This model was not loaded by name, so pass tokenizer= with it.")
    if not isinstance(source, str):
        return source
    tokenizer = from_pretrained(transformers.AutoTokenizer, _model_folder(source))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise UsageError(f"{source} has no tokenizer files. Name a model that has, as --tokenizer.")
    return tokenizer


def load_policy(
    settings: ModelSettings,
    tokenizer: Any,
    lora: dict[str, Any] | None = None,
    is_resume: bool = False,
) -> Policy:
    """Load the policy. A live model is moved to the device and made float32, in place."""
    model = _load_model(settings.model) if isinstance(settings.model, str) else settings.model
    device = choose_device(settings.device)
    if lora and not is_resume:  # a run that has begun goes on as it began
        _check_targets(model, lora["target_modules"])
    # An update of lr x 1 vanishes in a bfloat16 weight, so the master weights are float32.
    model = model.to(device, torch.float32)
    is_standard = isinstance(getattr(model, "config", None), transformers.PreTrainedConfig)
    if is_standard and getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default, sdpa, leaves the cap out
    if lora:
        model = _with_lora(model, lora)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}
    return Policy(
        model,
        tokenizer,
        dtype[choose_precision(settings.precision, device)],
        fast=settings.fast_path,
        max_batch_tokens=settings.max_batch_tokens,
        kv_cache_bytes=settings.kv_cache_gb and settings.kv_cache_gb * 1e9,
    )


def _model_folder(name: str) -> str:
    folder = Path(name).expanduser()
    if (folder / "model").is_dir():
        return str(folder / "model")
    if (folder / "config.toml").exists() and not (folder / "config.json").exists():
        raise UsageError(f"The run in {name} has no model yet. Finish it with train --resume.")
    return str(folder) if folder.exists() else name


def _warn_if_stale(folder: Path) -> None:
    run = RunFolder(folder.parent)
    exported = run.model_step() if folder.name in ("model", "adapter") else None
    if exported is not None and (reached := run.last_step()) > exported:
        log.warning(
            "%s is older than its run: it is from step %d, and the run went on to step %d. For the "
            "newer weights, finish the run with train --resume.",
            folder,
            exported,
            reached,
        )


@kept_generators()
def _load_model(name: str) -> Any:
    name = _model_folder(name)
    _warn_if_stale(Path(name))
    if (Path(name) / "adapter_config.json").exists():
        import peft  # slow to import, and most runs do without

        # Merged, the adapter is part of the starting point, and so of the KL's reference.
        model = from_pretrained(peft.AutoPeftModelForCausalLM, name, dtype=torch.float32)
        return model.merge_and_unload().requires_grad_(True)
    return from_pretrained(transformers.AutoModelForCausalLM, name, dtype=torch.float32)


def _check_targets(model: Any, targets: list[str] | str) -> None:
    """Refuse a LoRA target that names no layer; peft is content if any one matches."""
    names = [name for name, _ in model.named_modules()]
    for target in targets if isinstance(targets, list) else ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            layers = (n for n, m in model.named_modules() if getattr(m, "weight", None) is not None)
            hint = suggestion(target, sorted({name.rpartition(".")[2] for name in layers}))
            raise UsageError(f"lora_targets has {target!r}, which names no layer. {hint}")


def _with_lora(model: Any, options: dict[str, Any]) -> Any:
    import peft

    if isinstance(model, peft.PeftModel):
        raise UsageError("The model already has an adapter, which will train. Leave lora_rank out.")
    transposed = any(isinstance(m, transformers.Conv1D) for m in model.modules())
    try:
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=transposed, **options)
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"lora_targets does not fit this model: {error}") from error
