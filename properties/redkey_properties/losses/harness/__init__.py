"""A `case` is filled with logits by the `caller`, tried among `cases`, and given `causes`."""
