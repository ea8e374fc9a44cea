"""Holding any model against its original, at its real size.

`probe` chooses the inputs, and `pair` runs both models on one. `noise` says how far rounding may
part them, and `departures` whether a larger gap is a fault. `explain` and `tally` find the words.
"""
