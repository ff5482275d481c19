"""The language model: loading, the probe, packing, the output head, sharding and back ends."""
