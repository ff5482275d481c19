"""A model with its sampler, optimiser and processes. It knows no method or run folder."""
