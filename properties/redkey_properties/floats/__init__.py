"""For any function of float arrays: its number `formats`, their `rounding`, and its `gradients`."""
