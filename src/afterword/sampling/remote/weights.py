"""Write each version of the weights where servers can read it, and delete it once none will."""

import secrets
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from afterword.distributed.group import ProcessGroup
from afterword.model.border import Network
from afterword.model.io.saving import save_model
from afterword.model.policy import Policy
from afterword.model.precision import storage
from afterword.settings.model import SavePrecision

PREFIX = "afterword-"  # of every label
FULL_PREFIX = f"{PREFIX}full-"  # of those whose weights replace the server's own


@dataclass(frozen=True)
class Weights:
    """One version of the policy on disk: an adapter, or all its weights."""

    version: int
    label: str  # its name on a server
    folder: Path
    lora_rank: int  # 0 for all weights

    @property
    def adapter(self) -> str | None:
        """The name by which a request asks for it, if it is an adapter."""
        return self.label if self.lora_rank else None


class WeightFiles:
    """The versions that one launch of a run has written. All processes make and call it together.

    A label is never used twice, even after a resume: vLLM's prefix cache would take it for the old.
    """

    def __init__(self, folder: Path, processes: ProcessGroup, is_adapter: bool) -> None:
        self.folder, self.writes = folder, processes.is_first
        launch = processes.gather([secrets.token_hex(4)])[0]
        self.prefix = f"{PREFIX if is_adapter else FULL_PREFIX}{launch}-"
        self._unused: set[Path] = set()

    def label(self, version: int) -> str:
        return f"{self.prefix}{version}"

    def version(self, label: str) -> int | None:
        """Return the version that a label names, if it names one of this launch."""
        number = label.removeprefix(self.prefix)
        return int(number) if number != label and number.isdecimal() else None

    def write(self, policy: Policy) -> Weights:
        label, model, rank = self.label(policy.version), policy.model, 0
        folder = self.folder / label if self.writes else None
        if model is not policy.network:
            config = model.peft_config[model.active_adapter]
            rank = max([config.r, *config.rank_pattern.values()])
        if self.writes or policy.shards:  # all must take part in gathering each layer
            if rank:
                _write_adapter(model, folder)
            else:
                precision: SavePrecision = "bf16" if policy.dtype == torch.bfloat16 else "fp32"
                tokenizer = policy.codec.tokenizer
                # The server is to compute with the very weights that the trainer's matmuls do.
                save_model(model, tokenizer, folder, policy.origin, precision, to_nearest=True)
        return Weights(policy.version, label, self.folder / label, rank)

    def keep_only(self, labels: Collection[str]) -> None:
        """Delete the others, but only at the next call.

        A server reads an adapter's files again whenever it has evicted it, and dies if they are
        gone. A request that was cancelled just now may still be in its queue.
        """
        if self.writes:
            unused = {x for x in self.folder.glob(f"{PREFIX}*") if x.name not in labels}
            for path in unused & self._unused:
                shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that is still mapped
            self._unused = unused

    def delete(self) -> None:
        if self.writes:
            shutil.rmtree(self.folder, ignore_errors=True)


def _write_adapter(model: Network, folder: Path | None) -> None:
    """Write only what a server reads. peft's own saving also asks the Hub about the base."""
    import peft

    trained = storage.trained_weights(model)
    if folder is not None:
        name = model.active_adapter
        model.peft_config[name].save_pretrained(folder)
        tensors = peft.get_peft_model_state_dict(model, trained, name, save_embedding_layers=False)
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
