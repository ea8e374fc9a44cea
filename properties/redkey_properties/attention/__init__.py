"""A bare attention function. Imports run down this list.

- `reads`, `values` and `gradients` are the probes.
- `search` finds the smallest case that breaks a claim, and `explain` tries the `causes` on it.
- `runner` calls the subject, `noise` tells a departure from rounding, and `cases` makes the inputs.
"""
