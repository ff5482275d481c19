"""Put a saved adapter on its base model, with peft."""

import warnings
from typing import Any

from torch import Tensor

from afterword.errors import UsageError
from afterword.model.border import Config, Network
from afterword.model.io.pretrained import some_of
from afterword.runs.model_files import ModelFiles

SCORE = "base_model.model.score.weight"  # a reward model's head, among an adapter's weights


def adapter_weights(files: ModelFiles) -> dict[str, Tensor]:
    import peft  # slow to import, and most runs do without
    import safetensors

    try:
        return peft.load_peft_weights(files.name, device="cpu", revision=files.revision)
    except (ValueError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"Cannot read the weights of the adapter {files.name}: download or copy it again. "
            f"({error})"
        ) from None


def with_adapter(
    base: Network, files: ModelFiles, config: Config, apart: tuple[str, ...] = ()
) -> Network:
    """Load an adapter, and refuse one whose weights do not all find their places.

    `apart` names the weights in its file that the caller reads itself.
    """
    import peft

    options: dict[str, Any] = {"torch_device": "cpu", "revision": files.revision}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*adapter keys")  # refused below
            model = peft.PeftModel.from_pretrained(base, files.name, config=config, **options)
            found = model.load_adapter(files.name, model.active_adapter, **options)
    except (RuntimeError, ValueError, KeyError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"The adapter {files.name} does not fit its base: {reason}") from None
    missing = [key.replace(f".{model.active_adapter}.", ".") for key in found.missing_keys]
    unused = [key for key in found.unexpected_keys if key not in apart]
    if missing or unused:
        faults = [f"it lacks {some_of(missing)}"] if missing else []
        faults += [f"the base has no place for {some_of(unused)}"] if unused else []
        raise UsageError(
            f"The adapter {files.name} does not fit its base: {'; and '.join(faults)}. Check "
            "base_model_name_or_path in its adapter_config.json, or save it again with peft."
        )
    return model
