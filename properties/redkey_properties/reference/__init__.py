"""The NumPy reference, as subjects."""
