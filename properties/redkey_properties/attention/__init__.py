"""A bare attention function: the properties are in `attention`, and the rest in `harness`."""
