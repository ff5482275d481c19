"""KLPO: its records of the sampler, its replay buffer and store, and its loss."""
