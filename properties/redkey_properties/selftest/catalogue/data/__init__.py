"""Faults and honest variations of the training objectives."""
