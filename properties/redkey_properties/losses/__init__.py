"""A loss by itself: the properties are in `loss`, and what serves them is in `harness`."""
