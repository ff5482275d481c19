"""Patches on transformers, peft and torch, and what else relies on their private interfaces.

A patch changes one model's own modules, for a while. It changes no class, Python module, registry
or config, since other models share those. Each file names the private interfaces that it uses.
"""
