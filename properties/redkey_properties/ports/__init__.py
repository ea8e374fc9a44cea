"""Holding a subject's numbers against an oracle. Imports run down this list.

- `values` and `extremes` are the probes of a port, and `export` writes their checkpoints as files.
  `original` is the probe of a model that has an original.
- `published` gives a port config.json in each published form.
- `findings` puts a port's comparisons into words, and `masks` finds a finite mask that fits them.
- `diagnosis` alters the oracle until it agrees with the subject, or else locates the departure.
- `harness` hands a port each `DesignedCheckpoint`, and makes a `Comparison` of what it returns.
- `oracles` compute what is right: the reference, or whatever else is an `Oracle`.
- `causes` are the known `faults`, as alterations of the reference.
"""
