"""The processes that share a run: their group, torchrun, and sharded weights."""
