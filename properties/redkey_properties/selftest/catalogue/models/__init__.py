"""Faulty and honest models, seen as black boxes: a file for each topic.

Each wraps or subclasses the reference, which has no fault switches of its own. `kit` builds them,
and `designs` holds the sound designs that some faults then spoil.
"""
