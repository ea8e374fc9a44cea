"""The documents' figures: the properties are in `figures`, and their caller in `harness`."""
