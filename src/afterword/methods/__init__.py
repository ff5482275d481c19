"""The training methods, one folder each. `registry.py` lists them."""
