"""Rollouts that can be learned from later: their records, digests and store. Internal."""
