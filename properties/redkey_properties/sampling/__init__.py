"""A sampler: the properties are in `sampling`, and what serves them is in `harness`."""
