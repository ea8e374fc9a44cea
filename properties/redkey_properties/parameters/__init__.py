"""A count of parameters: the property is in `parameters`, and the rest in `harness`."""
