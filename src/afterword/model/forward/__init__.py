"""The fast and the plain forward pass, and the probe that compares them."""
