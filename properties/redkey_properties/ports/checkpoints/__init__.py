"""The checkpoints that a port is given: each has an oracle, and inputs to go with it."""
