"""Run the model for the sampler, with its cache."""
