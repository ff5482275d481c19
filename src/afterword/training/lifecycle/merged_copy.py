"""Decide whether a LoRA run's model/ holds the merged weights, or the adapter."""

import logging
from pathlib import Path

import torch

from afterword.model.border import Network
from afterword.settings.training import TrainSettings

log = logging.getLogger(__name__)

LARGE = 10**9  # weights, which take 4 GB in float32


def saves_merged(settings: TrainSettings, network: Network, run: Path) -> bool:
    """Check whether a run is to write whole weights. One that is resumed does as it did before."""
    if "save_merged" in settings.ignored():  # there is no adapter, or no base to open it on
        return True
    if settings.run.save_merged is not None:
        return settings.run.save_merged
    if settings.run.save_precision or (run / "model" / "config.json").exists():
        return True
    # A byte of nf4 holds two weights.
    weights = sum(x.numel() * (2 if x.dtype == torch.uint8 else 1) for x in network.parameters())
    if weights >= LARGE:
        log.info("The model is saved as its adapter. `afterword export` writes the merged weights.")
    return weights < LARGE
