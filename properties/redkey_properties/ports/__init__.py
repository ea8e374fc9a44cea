"""Holding a port's numbers against an oracle. Imports run down this list.

- `numerics` has the properties, and `export` writes their checkpoints as files.
- `diagnosis` alters the oracle until it agrees with the subject, or else locates the departure.
- `harness` hands a port each checkpoint, and makes a `Comparison` of what it returns.
- `checkpoints` are designed to bring out mistakes.
- `oracles` compute what is right: the reference, or transformers.
- `causes` are the known mistakes, with their bodies for the reference.
"""
