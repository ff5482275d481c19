"""Every random stream is seeded by (the run's seed, one of these, its own coordinates).

So no stream depends on what another has drawn, and a checkpoint needs no generator's state.
"""

ORDER, TRAINING, EVALUATION, MINIBATCHES, GLOBALS, REPLAY, SUPPORT, RESETS, RETENTION = range(1, 10)
