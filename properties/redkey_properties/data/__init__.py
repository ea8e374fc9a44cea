"""Probes of the code that makes training examples and scores them."""
