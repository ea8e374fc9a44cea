"""Holding a port against the reference. Imports run down this list.

- `values` and `extremes` are the probes, and `export` writes their checkpoints as files.
- `diagnosis` alters the reference until it agrees with a port, or else locates the departure.
- `harness` hands a port each `DesignedCheckpoint`, and makes a `Comparison` of what it returns.
- `causes` are the known faults of ports.
"""
