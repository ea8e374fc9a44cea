"""Holding any model against its original, at its real size.

`probe` chooses the inputs, and `pair` runs both models on one. `noise` says how large a `gap`
rounding may leave, and `departures` whether a larger one is a fault. `vocabulary` tries single
tokens, with the help of the `tables`. `explain` and `tally` find the words.
"""
