"""Memory RL: episodes that the model sees only through a fixed-size memory."""
