"""Attention functions: a tiled `kernel`, with `faults` planted in it, and `honest_forms`."""
