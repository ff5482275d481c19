"""Training from written samples: supervised, and ILQL."""
